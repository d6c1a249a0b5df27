# RefCOCOg, google splits: train and val, which share images.
dataset = dict(
    name="refcocog_google",
    root="data/coco",
    readers=[
        dict(type="Refer", name="refcocog", splitter="google"),
        dict(type="TransVGLists", name="gref"),
    ],
    test="val",
    metrics=["ReferringMetric"],
)
