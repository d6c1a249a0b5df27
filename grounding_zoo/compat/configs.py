"""The steps of mmengine's config reader, which exposes them only as private methods.

``Config.fromfile`` returns the merged result alone. These steps let a caller validate each file before the merge.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmengine.config import Config, ConfigDict


def expand_templates(path: Path) -> tuple[str, dict[str, str]]:
    """Read a UTF-8 config and expand ``{{fileDirname}}``, ``{{$VARIABLE:default}}`` and ``{{_base_.key}}``.

    Returns:
        The text without a byte order mark, and the placeholders to pass to ``fill_placeholders``.
    """
    with TemporaryDirectory() as directory:
        expanded = Path(directory, path.name)
        Config._substitute_predefined_vars(str(path), str(expanded))
        Config._substitute_env_variables(str(expanded), str(expanded))
        placeholders = Config._pre_substitute_base_vars(str(expanded), str(expanded))
        return expanded.read_text(encoding="utf-8-sig"), placeholders


def fill_placeholders(values: dict[str, Any], placeholders: dict[str, str], base: dict[str, Any]) -> dict[str, Any]:
    """Replace each placeholder of ``{{_base_.key}}`` in ``values`` with the value in ``base``."""
    return Config._substitute_base_vars(values, placeholders, base)


def resolve_base(name: str, config_path: Path) -> tuple[Path, str | None]:
    """Return the path of a ``_base_`` entry, and its registry scope if it has the form ``mmdet::FILE``."""
    path, scope = Config._get_cfg_path(name, str(config_path))
    return Path(path), scope


def to_config_dict(values: dict[str, Any], scope: str | None) -> ConfigDict:
    """Copy ``values`` into dicts with attribute access, as a Python config expects of ``_base_``."""
    return Config._dict_to_config_dict(values, scope)


def merge_into_base(values: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    """Merge by mmengine's rules, including ``_delete_``."""
    return Config._merge_a_into_b(values, base)
