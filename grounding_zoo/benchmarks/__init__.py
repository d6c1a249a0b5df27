"""``gzoo bench``: the time of prediction, evaluation and training, by stage."""
