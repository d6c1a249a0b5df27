"""Patches for checkpoint and YAML loading.

mmengine unpickles downloaded files without restriction, its YAML loader builds any object, and timm ignores missing
keys.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import yaml
from mmengine.fileio.handlers import yaml_handler


def patch_yaml_loader() -> None:
    yaml_handler.Loader = yaml.SafeLoader


@contextmanager
def patch_checkpoint_reader(read: Callable[[Path], Any]) -> Iterator[None]:
    """Make OpenMMLab read every local or downloaded checkpoint with ``read`` within the block."""
    from unittest.mock import patch

    import torch
    from mmengine.runner import checkpoint

    def read_url(url: str, **options: Any) -> Any:
        path = Path(torch.hub.get_dir(), "checkpoints", _get_cache_name(url))
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path))
        return read(path)

    def read_file(name: str, map_location: Any = None) -> Any:
        return read(Path(name).expanduser())

    with (
        patch.object(checkpoint, "load_url", read_url),
        patch.dict(checkpoint.CheckpointLoader._schemes, {"": read_file}),
        patch.object(torch, "load", read_file),  # the remaining schemes call it directly
    ):
        yield


def _get_cache_name(url: str) -> str:
    """Return torch.hub's file name if it has a content hash. Other names, such as "best.pth", are not unique."""
    name = Path(urlparse(url).path).name
    if re.search(r"-[0-9a-f]{8,}\.", name):
        return name
    return f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{name}"


@contextmanager
def supply_checkpoint(content: dict[str, Any]) -> Iterator[None]:
    """Make OpenMMLab receive ``content`` for any checkpoint name within the block."""
    from unittest.mock import patch

    from mmengine.runner import CheckpointLoader

    with patch.object(CheckpointLoader, "load_checkpoint", return_value=content):
        yield


@contextmanager
def wrap_timm_loader(wrapper: Callable[..., None]) -> Iterator[None]:
    """Make timm call ``wrapper(load_pretrained, model, **arguments)`` in place of its own ``load_pretrained``."""
    from unittest.mock import patch

    from timm.models import _builder

    with patch.object(_builder, "load_pretrained", partial(wrapper, _builder.load_pretrained)):
        yield
