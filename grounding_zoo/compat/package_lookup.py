"""mmengine finds packages through ``pkg_resources`` and ``pkgutil.find_loader``, which have both been removed."""

import pkgutil
from importlib.util import find_spec
from pathlib import Path

from mmengine.config import config, utils


def _is_installed(package: str) -> bool:
    return find_spec(package) is not None


def _get_installed_path(package: str) -> str:
    spec = find_spec(package)
    assert spec is not None and spec.origin is not None
    return str(Path(spec.origin).parent)


def patch_package_lookup() -> None:
    """Patch the lookups for ``_base_ = "mmdet::..."`` and for the mmcv check that precedes building an optimizer."""
    for module in (config, utils):
        module.is_installed = _is_installed
    config.get_installed_path = _get_installed_path
    # Patching its callers instead would import torch.
    pkgutil.find_loader = lambda name: getattr(find_spec(name), "loader", None)  # type: ignore[attr-defined]
