# RefCOCOg, umd splits: train, val, test.
dataset = dict(
    name="refcocog",
    root="data/coco",
    readers=[
        dict(type="Refer", name="refcocog", splitter="umd"),
        dict(type="TransVGLists", name="gref_umd"),
        dict(type="MDETRJson", name="refcocog"),
    ],
    metrics=["ReferringMetric"],
)
