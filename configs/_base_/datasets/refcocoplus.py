# RefCOCO+, unc splits: train, val, testA, testB.
dataset = dict(
    name="refcocoplus",
    root="data/coco",
    readers=[
        dict(type="Refer", name="refcoco+", splitter="unc"),
        dict(type="TransVGLists", name="unc+"),
        dict(type="MDETRJson", name="refcoco+"),
    ],
    test="val",
    metrics=["ReferringMetric"],
)
