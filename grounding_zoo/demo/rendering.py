"""Renders results and messages as HTML. Every string that may contain user input is escaped here."""

import re
from collections.abc import Sequence
from html import escape
from pathlib import Path

from PIL import Image

from grounding_zoo.demo.file_store import get_file_url
from grounding_zoo.inference.results import Found, Result
from grounding_zoo.io.files import write_json
from grounding_zoo.structures.text import Text
from grounding_zoo.visualization.instances import MIN_LONG_SIDE, PALETTE, DrawnInstance, draw_instances
from grounding_zoo.visualization.panoptic import draw_panoptic

# The page shows an overlay at about this size, so the numbers and labels in it stay readable.
OVERLAY_LONG_SIDE, COMPARISON_LONG_SIDE = 640, MIN_LONG_SIDE
MAX_NAME_LENGTH = 60


def render_error(message: str) -> str:
    return f'<p class="message error" role="alert">{escape(message)}</p>'


def render_notice(message: str) -> str:
    return f'<p class="message notice">{escape(message)}</p>'


def render_progress(message: str, fraction: float | None = None) -> str:
    """Render a message above a progress bar, which is indeterminate without ``fraction``."""
    value = "" if fraction is None else f' value="{fraction:.3f}"'
    return f'<p class="message" role="status">{escape(message)}<progress{value}></progress></p>'


def render_description(model_name: str, description: str) -> str:
    return f"<p><b>{escape(model_name)}</b> {escape(description)}</p>"


def render_column(model_name: str, content: str) -> str:
    """Put the HTML ``content`` below a model's name."""
    return f"<section><h3>{escape(model_name)}</h3>{content}</section>"


def format_file_stem(image_name: str, model_name: str, position: int | None) -> str:
    """Name a download with only letters, digits, "-" and "_". ``position`` distinguishes the models of a comparison."""
    parts = [Path(image_name).stem, str(position or ""), model_name.removesuffix(".pth")]
    slugs = (re.sub(r"[^A-Za-z0-9_-]+", "-", part)[-MAX_NAME_LENGTH:].strip("-") for part in parts)
    return "_".join(filter(None, slugs))


def render_result(result: Result, texts: Sequence[str], notices: Sequence[str], stem: Path, is_compared: bool) -> str:
    """Write a result's files, and render its overlay, its download links and a caption for each detection.

    Args:
        result: The detections.
        texts: The text prompts. A phrase without a detection gets a caption too.
        notices: The messages that the library logged during the prediction.
        stem: The path of the downloads, without a suffix, in a new directory.
        is_compared: Whether another result shares the page's width.
    """
    records = result.records()
    records_path, figure_path = stem.with_suffix(".json"), stem.with_suffix(".png")
    write_json(records_path, records)
    result.draw().save(figure_path, compress_level=1)
    # A few-shot model reports an empty mask as a detection with an empty box.
    detections = [item for item in result if item.phrase or item.label or item.box[0] != item.box[2]]
    has_masks = any("mask" in record for record in records)
    overlay = _draw_overlay(result, detections, has_masks, COMPARISON_LONG_SIDE if is_compared else OVERLAY_LONG_SIDE)
    overlay_path = stem.with_suffix(".overlay.png")
    overlay.save(overlay_path, compress_level=1)
    links = "".join(
        f'<a href="{get_file_url(path)}" download="{path.name}">Download {label}</a>'
        for label, path in (("JSON", records_path), ("PNG", figure_path))
    )
    captions = "".join(f"<li>{caption}</li>" for caption in _render_captions(result, detections, texts))
    return (
        f'<img src="{get_file_url(overlay_path)}" width="{overlay.width}" height="{overlay.height}" alt="Detections">'
        f"<nav>{links}</nav>{''.join(map(render_notice, dict.fromkeys(notices)))}<ul>{captions}</ul>"
    )


def _draw_overlay(result: Result, detections: Sequence[Found], has_masks: bool, long_side: int) -> Image.Image:
    """Draw all detections in one image without captions, numbered from 1."""
    scale = long_side / max(result.image.size)
    width, height = (max(1, round(side * scale)) for side in result.image.size)
    image = result.image.resize((width, height), Image.Resampling.BICUBIC)
    if result.panoptic:
        return draw_panoptic(image, result.panoptic)
    instances = []
    for detection in detections:
        x1, y1, x2, y2 = (value * scale for value in detection.box)
        instances.append(DrawnInstance(0, (0, 0), (x1, y1, x2, y2), detection.make_mask if has_masks else None))
    return draw_instances(image, [" "], instances).crop((0, 0, width, height))


def _render_captions(result: Result, detections: Sequence[Found], texts: Sequence[str]) -> list[str]:
    captions = []
    for index, detection in enumerate(detections):
        tag = f'<span class="tag" style="background: {PALETTE[index % len(PALETTE)]}">{index + 1}</span> '
        captions.append(("" if result.panoptic else tag) + escape(str(detection)))
    detected = {(detection.text, detection.phrase) for detection in detections}
    for text in map(Text.parse, texts):
        captions += [
            f"{escape(phrase)}: nothing found" for phrase in text.phrases if (text.string, phrase) not in detected
        ]
    return captions or ["nothing found"]
