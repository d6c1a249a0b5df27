# ReferItGame (RefCLEF), Berkeley splits: train, val, test.
dataset = dict(
    name="referit",
    root="data/referit",
    # The generated scenes keep all their images in train2014.
    readers=[
        dict(
            type="Refer",
            name="refclef",
            splitter="berkeley",
            images=["images/saiapr_tc-12", "saiapr_tc-12", "train2014"],
        ),
        dict(
            type="TransVGLists",
            name="referit",
            box_format="xyxy",
            images=["referit/images", "images", "train2014"],
        ),
    ],
    metrics=["ReferringMetric"],
)
