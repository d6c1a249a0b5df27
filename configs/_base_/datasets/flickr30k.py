# Flickr30k Entities, boxes only: train, val, test.
dataset = dict(
    name="flickr30k",
    root="data/flickr30k",
    readers=["Flickr30kEntities"],
    metrics=["AverageRecall", "ReferringMetric"],
)
