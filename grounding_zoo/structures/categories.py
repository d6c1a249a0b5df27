"""The classes of the public benchmarks, for a model that is built without their annotations."""

from grounding_zoo.structures.panoptic import Category, sort_stuff_first

_CITYSCAPES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
    20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car", 27: "truck",
    28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle",
}  # fmt: skip
CITYSCAPES = [Category(id, name, id >= 24) for id, name in _CITYSCAPES.items()]
"""The 19 evaluated classes, by label id."""

COCO_THING_NAMES = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat", "traffic light",
    "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog", "horse", "sheep", "cow", "elephant",
    "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard",
    "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich", "orange", "broccoli",
    "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant", "bed", "dining table", "toilet",
    "tv", "laptop", "mouse", "remote", "keyboard", "cell phone", "microwave", "oven", "toaster", "sink", "refrigerator",
    "book", "clock", "vase", "scissors", "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip
"""COCO's 80 object classes. The order is stored in weights."""
# Some detectors use PASCAL VOC's names for these classes.
_COCO_NAME_BY_ALIAS = {
    "motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "pottedplant": "potted plant",
    "diningtable": "dining table", "tvmonitor": "tv",
}  # fmt: skip

PLACEHOLDER_CATEGORIES = [Category(1, "stuff", False), Category(2, "thing", True)]


def normalize_class_name(name: str) -> str:
    """Return the name in lower case, as COCO spells it."""
    return _COCO_NAME_BY_ALIAS.get(name.lower(), name.lower())


def get_named_categories(name: str | None) -> list[Category]:
    """Return a benchmark's categories, or placeholders. COCO's ids are consecutive, unlike those in its files."""
    if name != "coco":
        return CITYSCAPES if name == "cityscapes" else PLACEHOLDER_CATEGORIES
    from mmdet.datasets import CocoPanopticDataset

    metainfo = CocoPanopticDataset.METAINFO
    return sort_stuff_first(
        [
            Category(index, class_name, class_name in metainfo["thing_classes"])
            for index, class_name in enumerate(metainfo["classes"], 1)
        ]
    )
