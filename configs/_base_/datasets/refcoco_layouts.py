# RefCOCO and RefCOCO+ without images, for a model that ranks proposals: train, val, testA, testB.
dataset = dict(
    name="refcoco_layouts",
    root="data/coco",
    readers=["LayoutLines", "ReferLayouts"],
    test="val",
    metrics=["ReferringMetric"],
)
