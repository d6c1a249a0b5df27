# Cityscapes, panoptic: train, val.
dataset = dict(
    name="cityscapes",
    root="data/cityscapes",
    readers=["Cityscapes"],
    test="val",
    metrics=["PanopticQuality", "InstanceAP", "SemanticIoU"],
)
