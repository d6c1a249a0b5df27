"""Model directories in the layout of the Hugging Face hub: safetensors, a config and a tokenizer."""

from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from grounding_zoo.errors import ZooError, summarize_exception
from grounding_zoo.io.files import atomic_write, read_json, read_text, write_json

WEIGHTS_NAME, CONFIG_NAME, TOKENIZER_NAME = EXPORT_FILE_NAMES = ("model.safetensors", "config.json", "tokenizer.json")
HUB_PREFIX = "hf-hub:"


def write_model_directory(
    directory: Path, state_dict: dict[str, Tensor], metadata: dict[str, Any], tokenizer: str | None
) -> None:
    """Write the weights, the tokenizer and, last, config.json, whose presence marks the directory as complete.

    Args:
        directory: The output directory.
        state_dict: The model's tensors.
        metadata: The other fields of a checkpoint, for config.json.
        tokenizer: The serialized tokenizer, if any. Assets that equal it are replaced with its file name.
    """
    with atomic_write(directory / WEIGHTS_NAME) as file:
        file.write(save({name: tensor.contiguous().clone() for name, tensor in state_dict.items()}, {"format": "pt"}))
    if tokenizer is not None:
        with atomic_write(directory / TOKENIZER_NAME) as file:
            file.write(tokenizer.encode())
    assets = {
        component_name: {
            key: TOKENIZER_NAME if key == "tokenizer" and value == tokenizer else value
            for key, value in component_assets.items()
        }
        for component_name, component_assets in metadata["assets"].items()
    }
    write_json(directory / CONFIG_NAME, metadata | {"assets": assets})


def read_model_metadata(directory: Path) -> dict[str, Any]:
    """Read config.json, and restore the tokenizer in its assets. Return {} if it is missing or not a JSON object."""
    metadata = read_json(directory / CONFIG_NAME) if (directory / CONFIG_NAME).is_file() else {}
    if not isinstance(metadata, dict):
        return {}
    assets = metadata.get("assets")
    if not isinstance(assets, dict):  # another library's config
        return metadata
    for component_assets in assets.values():
        if isinstance(component_assets, dict) and component_assets.get("tokenizer") == TOKENIZER_NAME:
            component_assets["tokenizer"] = read_text(directory / TOKENIZER_NAME)
    return metadata


def locate_weights(name: str | Path) -> Path:
    """Return the local path of ``name``. ``hf-hub:OWNER/MODEL`` is downloaded to the hub's cache."""
    if not str(name).startswith(HUB_PREFIX):
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(Path(name).as_posix().removeprefix(HUB_PREFIX), allow_patterns=list(EXPORT_FILE_NAMES))
        )
    except Exception as error:  # the hub's client and its HTTP library each have their own exception types
        raise ZooError(
            f"Cannot download {name}: {summarize_exception(error)}\n"
            f"Pass a directory with its {WEIGHTS_NAME} and {CONFIG_NAME} instead."
        ) from None
