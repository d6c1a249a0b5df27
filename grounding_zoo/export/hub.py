"""Exports a model directory for the Hugging Face hub: weights, config, assets and a model card."""

from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from grounding_zoo.configuration.introspection import get_component_configs
from grounding_zoo.configuration.schema import Config
from grounding_zoo.errors import ZooError
from grounding_zoo.io.files import atomic_write
from grounding_zoo.models.model import GroundingModel
from grounding_zoo.models.prompts.text_encoder import TextEncoder
from grounding_zoo.registry import resolve_component
from grounding_zoo.tasks import build_task
from grounding_zoo.weights.checkpoint import HEADER
from grounding_zoo.weights.hub import EXPORT_FILE_NAMES, write_model_directory

MODEL_CARD_TEMPLATE = """\
---
library_name: grounding_zoo
pipeline_tag: {task}
tags: [visual-grounding]
---

# {name}

A Grounding Zoo model, with a config for the dataset {dataset}.{synthetic_note}{plugin_note}

| Component | Type |
|---|---|
{component_rows}

```python
from grounding_zoo import Inferencer

inferencer = Inferencer("hf-hub:OWNER/MODEL")  # or the path of this directory
result = inferencer("photo.jpg"{prompt})
result.draw().save("prediction.png")
```

`config.json` has the complete config, and `gzoo test` evaluates the model. The licenses of its training data and of its
initial weights may limit its use.
"""


def require_empty_directory(directory: Path) -> None:
    """Raise ``ZooError`` if ``directory`` is a file, or contains anything but hidden files."""
    if not directory.exists():
        return
    if directory.is_file() or any(not path.name.startswith(".") for path in directory.iterdir()):
        raise ZooError(f"{directory} exists and is not an empty directory. Pass a new path, or one that ends in .onnx.")


def export_directory(model: GroundingModel, config: Config, output_directory: Path) -> None:
    """Write ``model`` and its model card to a new or empty directory. It must not be optimized for inference."""
    require_empty_directory(output_directory)
    assets = model.assets()
    tokenizer = assets["prompt_encoder"].get("tokenizer")
    if tokenizer is None and isinstance(model.prompt_encoder, TextEncoder):
        tokenizer = model.prompt_encoder.tokenizer.to_str()
    for component_assets in assets.values():
        for name, value in component_assets.items():
            if isinstance(value, Mapping):  # a transformers config; a vocabulary's "/" is not a path
                component_assets[name] = _strip_absolute_paths(value)
    metadata = HEADER | {
        "config": _strip_absolute_paths(config.to_dict()),
        "assets": assets,
        "trained_on": model.trained_on,
    }
    try:
        with atomic_write(output_directory / "README.md") as file:
            file.write(_render_model_card(model, config).encode())
        write_model_directory(output_directory, model.state_dict(), metadata, tokenizer)
    except BaseException:
        if output_directory.is_dir():  # remove the partial export, so that a retry finds an empty directory
            for name in (*EXPORT_FILE_NAMES, "README.md"):
                (output_directory / name).unlink(missing_ok=True)
        raise


def _strip_absolute_paths(value: Any) -> Any:
    """Reduce absolute paths to file names. They disclose the author's file system, and are invalid elsewhere."""
    if isinstance(value, Mapping):
        return {key: _strip_absolute_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_strip_absolute_paths, value))
    return PurePath(value).name if isinstance(value, str) and PurePath(value).is_absolute() else value


def _format_inline_code(text: str) -> str:
    return "`" + " ".join(text.replace("`", "'").replace("|", "/").split()) + "`"


def _render_model_card(model: GroundingModel, config: Config) -> str:
    task = build_task(model)
    components = get_component_configs(config.model)
    plugin_types = [
        _format_inline_code(entry["type"])
        for registry, entry in components.values()
        if not resolve_component(registry, entry)[0].__module__.startswith("grounding_zoo.")
    ]
    plugin_note = f" It needs the plugin that defines {', '.join(plugin_types)}: add `plugins=[FILE]` below."
    is_synthetic = config.dataset.name.startswith("shapes")
    return MODEL_CARD_TEMPLATE.format(
        task=task.pipeline_tag,
        name=_format_inline_code(config.name),
        dataset=_format_inline_code(config.dataset.name),
        synthetic_note=" That dataset is synthetic, and contains no photographs." if is_synthetic else "",
        plugin_note=plugin_note if plugin_types else "",
        component_rows="\n".join(
            f"| {key} | {_format_inline_code(entry['type'])} |" for key, (_, entry) in components.items()
        ),
        prompt=f", {task.example_prompt}" if task.example_prompt else "",
    )
