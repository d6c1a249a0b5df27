# Panoptic Narrative Grounding: train, val.
dataset = dict(name="png", root="data/coco", readers=["PanopticNarratives"], test="val", metrics=["AverageRecall"])
