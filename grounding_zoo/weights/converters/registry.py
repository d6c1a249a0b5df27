"""The registry of converters, which map the layout of a published weights file to this package's keys."""

from typing import Any

from mmengine.registry import Registry

from grounding_zoo.weights.converters.key_mapping import ConvertedCheckpoint

CONVERTERS = Registry("converter", scope="grounding_zoo")
"""Functions from a weights file's content to a ``ConvertedCheckpoint``, or to None for any other layout."""


def convert_layout(content: dict[Any, Any]) -> ConvertedCheckpoint | None:
    """Apply the last registered converter that accepts ``content``, so that a plugin's precedes the built-in ones."""
    for convert in reversed(CONVERTERS.module_dict.values()):
        if converted := convert(content):
            return converted
    return None
