# Generated scenes with narratives, written to data/shapes on first use.
dataset = dict(name="shapes_narratives", readers=["PanopticNarratives"], metrics=["AverageRecall"])
