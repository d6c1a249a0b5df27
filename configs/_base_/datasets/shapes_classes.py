# Generated scenes in which a class is a color and a shape, written to data/shapes on first use.
dataset = dict(
    name="shapes_classes",
    readers=[dict(type="COCO20i", year=2014)],
    metrics=["FewShotIoU"],
    fold=0,
    held_out_in_training="absent",
    min_pixels=100,
)
