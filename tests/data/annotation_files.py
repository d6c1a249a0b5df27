"""Writers of minimal annotation files for 100 x 80 images."""

import json
import pickle
from pathlib import Path

from PIL import Image

from grounding_zoo.configuration.schema import DatasetConfig
from grounding_zoo.data.source import DataSource

SIZE = (80, 100)
POLYGON = [10, 20, 95, 20, 95, 60, 10, 60]
"""85 x 40 = 3,400 pixels."""
REFER = {"type": "Refer", "name": "refcoco", "splitter": "unc"}


def make_source(*readers, **settings):
    entries = [{"type": reader} if isinstance(reader, str) else reader for reader in readers]
    return DataSource(DatasetConfig(name="custom", root=str(Path.cwd()), readers=entries, metrics=["any"], **settings))


def create_parent(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def write_json(path, content):
    create_parent(path).write_text(json.dumps(content))


def write_image(path):
    Image.new("RGB", SIZE[::-1]).save(create_parent(path))


def write_jsonl(split, records):
    defaults = {"image": "0.jpg", "text": "the tile", "box": [10, 20, 95, 60]}
    Path(f"{split}.jsonl").write_text("\n".join(json.dumps(defaults | record) for record in records))
    for record in records:
        write_image((defaults | record)["image"])


def make_coco(annotations, categories=("tile",)):
    """One image for each annotation, unless the annotation sets its ``image_id``."""
    defaults = {"category_id": 1, "COCO_category_id": 1, "bbox": [10, 20, 85, 40], "segmentation": [POLYGON]}
    records = [defaults | {"id": index, "image_id": index} | fields for index, fields in enumerate(annotations)]
    image_ids = sorted({record["image_id"] for record in records})
    return {
        "images": [{"id": index, "file_name": f"{index}.jpg", "height": 80, "width": 100} for index in image_ids],
        "annotations": records,
        "categories": [{"id": index, "name": name} for index, name in enumerate(categories, 1)],
    }


def write_refer(content, refs, name="refcoco", splitter="unc"):
    defaults = {"ref_id": 0, "ann_id": 0, "image_id": 0, "split": "val", "sentences": [{"sent": "the tile"}]}
    write_json(f"{name}/instances.json", content)
    Path(f"{name}/refs({splitter}).p").write_bytes(pickle.dumps([defaults | ref for ref in refs], 2))


def write_panoptic(id_map, category_by_segment, categories=(("tile", 1),), image_format="PNG"):
    segments = [
        {"id": segment_id, "category_id": category_id, "bbox": [10, 20, 85, 40]}
        for segment_id, category_id in category_by_segment.items()
    ]
    content = make_coco([{}]) | {
        "annotations": [{"image_id": 0, "file_name": "0.png", "segments_info": segments}],
        "categories": [
            {"id": index, "name": name, "isthing": is_thing} for index, (name, is_thing) in enumerate(categories, 1)
        ],
    }
    write_json("annotations/panoptic_val2017.json", content)
    id_map.save(create_parent("annotations/panoptic_val2017/0.png"), image_format)
