"""The base class of panoptic readers."""

from abc import abstractmethod
from pathlib import Path

from grounding_zoo.data.readers.base import Reader
from grounding_zoo.structures.panoptic import Category, Segmentation
from grounding_zoo.structures.sample import Caption, Sample, Size
from grounding_zoo.structures.text import EMPTY_TEXT


class PanopticReader(Reader):
    """A reader of panoptic data. It also implements ``categories``.

    ``read`` builds each sample with ``make_panoptic_sample``, from a frozen dataclass derived from ``Segmentation``:

    - ``path`` is the id map's file, which must exist, and ``image_id`` identifies the image in written results.
    - ``listed`` is None if the thing segments are the instances. Otherwise it is a tuple of ``Instance(category, box,
      mask, is_crowd)``, which may overlap. Boxes are (x1, y1, x2, y2) in continuous pixel coordinates.
    - ``decode((height, width))`` returns ``Panoptic(ids, segments)``. ``ids`` is an (H, W) integer array in which 0 is
      void and n is ``segments[n - 1]``. Each ``Segment(category, is_crowd)`` must have at least one pixel.
    """

    has_masks = True

    @abstractmethod
    def categories(self, split: str) -> list[Category]:
        """Return the classes of a split. It may be called before ``read``.

        Args:
            split: A name from ``splits``.

        Returns:
            At most 255 ``Category(id, name, is_thing)`` with distinct names, in any order. Classes are matched by
            ``name``, and ``id`` is used only in written results.
        """


def make_panoptic_sample(image: Path, size: Size | None, segmentation: Segmentation) -> Sample:
    """Build a sample with ``segmentation`` and one empty caption. ``size`` is (height, width), or None if unknown."""
    return Sample(image, size, (Caption(EMPTY_TEXT, ()),), segmentation)
