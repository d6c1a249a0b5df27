# COCO panoptic, or your own data in its format: train, val.
dataset = dict(
    name="coco_panoptic",
    root="data/coco",
    readers=["COCOPanoptic"],
    test="val",
    metrics=["PanopticQuality", "InstanceAP", "SemanticIoU"],
)
