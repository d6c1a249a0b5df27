# Generated scenes with three classes of things and five of stuff, written to data/shapes on first use.
dataset = dict(
    name="shapes_panoptic", readers=["COCOPanoptic"], metrics=["PanopticQuality", "InstanceAP", "SemanticIoU"]
)
