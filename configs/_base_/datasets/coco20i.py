# COCO-20i on the 2017 splits, as in CyCTR's code: train, val.
dataset = dict(
    name="coco20i",
    root="data/coco",
    readers=[dict(type="COCO20i", year=2017)],
    test="val",
    metrics=["FewShotIoU"],
    fold=0,
    episodes=5000,
)
