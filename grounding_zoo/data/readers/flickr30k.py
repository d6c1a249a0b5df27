import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from grounding_zoo.data.readers.base import Reader
from grounding_zoo.data.readers.parsing import group_by_image, parse_image_size, parse_xyxy_box, wrap_parse_errors
from grounding_zoo.errors import ZooError
from grounding_zoo.io.files import make_read_error, read_text
from grounding_zoo.registry import READERS
from grounding_zoo.structures.sample import Caption, Referent, Region, Sample, Size
from grounding_zoo.structures.text import Text
from grounding_zoo.utils.console import create_progress_bar

PHRASE = re.compile(r"\[/EN#(\d+)\S*\s([^\[\]]*)\]")
COORDINATE_TAGS = ("xmin", "ymin", "xmax", "ymax")


@READERS.register_module()
class Flickr30kEntities(Reader):
    """Flickr30k Entities, which has boxes only. A phrase's target encloses all the boxes of its chain."""

    protocol = "merged-box protocol"
    dataset_id = "flickr30k"

    def __init__(self, root: Path) -> None:
        super().__init__(root / "flickr30k" if (root / "flickr30k").is_dir() else root)
        # The annotation archive may be extracted to either directory.
        self.sentences = self.find_path(["Sentences", "annotations/Sentences"])

    def layout(self) -> str:
        return "<split>.txt, Sentences/<id>.txt, Annotations/<id>.xml, images in flickr30k-images/"

    def splits(self) -> list[str]:
        names = ("test", "train", "val") if self.sentences.is_dir() else ()
        return [name for name in names if (self.root / f"{name}.txt").is_file()]

    def read(self, split: str) -> list[Sample]:
        return group_by_image(
            self.find_path(["flickr30k-images", "flickr30k_images", "images"]), self._read_captions(split)
        )

    def _read_captions(self, split: str) -> Iterator[tuple[str, Size, Caption]]:
        image_ids = dict.fromkeys(read_text(self.root / f"{split}.txt").split())
        for image_id in create_progress_bar(image_ids, f"read {split}", "image", leave=False):
            size, chains = _read_boxes(self.sentences.with_name("Annotations") / f"{image_id}.xml")
            path = self.sentences / f"{image_id}.txt"
            if not (lines := read_text(path)).strip():
                raise ZooError(f"{path} is empty.")
            has_caption = False
            for line_number, line in enumerate(lines.split("\n"), 1):
                record = f"{path.name}:{line_number}"
                with wrap_parse_errors(path, f"line {line_number}"):
                    caption = _parse_caption(line.strip(), chains)
                    for index in range(line.count("[/EN#") - len(caption.referents)):
                        self.skip_record(split, "phrases with no box", record, index)
                    if caption.referents:
                        has_caption = True
                        yield f"{image_id}.jpg", size, caption
                    elif line.strip():
                        self.skip_record(split, "sentences with no box", record)
            if not has_caption:
                self.skip_record(split, "images with no box", f"{image_id}.jpg")


def _read_boxes(path: Path) -> tuple[Size, dict[str, list[Region]]]:
    try:
        root = ElementTree.parse(path).getroot()
    except (OSError, LookupError, ValueError, ElementTree.ParseError) as error:
        raise make_read_error(path, "XML", str(error)) from None
    chains = defaultdict(list)
    with wrap_parse_errors(path):
        for item in root.iterfind("object[bndbox]"):
            corners = [float(item.findtext(f"bndbox/{corner}", "")) - 1 for corner in COORDINATE_TAGS]  # 1-based
            for name in item.iterfind("name"):
                chains[(name.text or "").strip()].append(Region(parse_xyxy_box(corners)))
        return parse_image_size({side: root.findtext(f"size/{side}", "") for side in ("height", "width")}), chains


def _parse_caption(line: str, chains: dict[str, list[Region]]) -> Caption:
    """Parse a sentence's markup. Phrases with no box stay in the text, but are not grounded."""
    string, *rest = PHRASE.split(line)
    spans, referents = [], []
    for chain, words, suffix in zip(rest[0::3], rest[1::3], rest[2::3], strict=True):
        if chain in chains:
            spans.append((len(string), len(string) + len(words)))
            referents.append(Referent(tuple(chains[chain])))
        string += words + suffix
    if "[/EN#" in string:
        raise ValueError("a phrase's bracket is not closed")
    return Caption(Text(string, tuple(spans)), tuple(referents))
