"""Parses mmengine's ``init_cfg``, so that building a backbone reads no file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from grounding_zoo.errors import ZooError, make_unknown_name_error

PRETRAINED_KEYS = ("type", "checkpoint", "prefix", "map_location")


@dataclass(frozen=True)
class WeightSource:
    """An entry of type ``Pretrained``."""

    checkpoint: str
    prefix: str = ""
    """The prefix of the keys to take from the checkpoint."""
    submodule: str = ""
    """The ``name`` of an ``override`` entry. It is empty for the whole backbone."""


@dataclass
class InitConfig:
    """The entries of an ``init_cfg``, in the order in which mmengine applies them."""

    initializers: list[dict[str, Any]] = field(default_factory=list)
    """Entries that read no file."""
    sources: list[WeightSource] = field(default_factory=list)
    overrides: list[dict[str, Any]] = field(default_factory=list)
    """Overrides of a ``Pretrained`` entry, which initialize a submodule again after loading."""

    @property
    def is_pretrained(self) -> bool:
        """Whether a checkpoint is named for the whole backbone."""
        return any(not source.submodule for source in self.sources)


def parse_init_cfg(init_cfg: Any) -> InitConfig:
    """Parse None, a dict or a list of dicts. The scopes "mmengine" and "mmdet" are removed from each ``type``."""
    parsed = InitConfig()
    sources: list[WeightSource] = []
    for entry in _normalize_entries(init_cfg):
        overrides = _normalize_entries(entry.pop("override", None))
        is_pretrained = entry.get("type") == "Pretrained"
        if is_pretrained:
            sources.append(_parse_source(entry))
        initializer_overrides = []
        for override in overrides:
            if "name" not in override:
                raise ZooError(f"The override {override} in init_cfg requires the key 'name'.")
            if is_pretrained and override.keys() == {"name"}:
                override = entry | override
            if override.get("type") == "Pretrained":
                submodule = str(override.pop("name"))
                (sources if is_pretrained else parsed.sources).append(_parse_source(override, submodule))
            else:
                initializer_overrides.append(override)
        if is_pretrained:
            parsed.overrides += initializer_overrides
        else:
            parsed.initializers.append(entry | ({"override": initializer_overrides} if initializer_overrides else {}))
    parsed.sources += sources  # mmengine applies top-level Pretrained entries last
    return parsed


def _normalize_entries(value: Any) -> list[dict[str, Any]]:
    entries = value if isinstance(value, list | tuple) else [value] if value else []
    if not all(isinstance(entry, Mapping) for entry in entries):
        raise ZooError(
            f"init_cfg must be a dict or a list of dicts, but is {value!r}. "
            "Name weights with init_cfg=dict(type='Pretrained', checkpoint=FILE_OR_URL)."
        )
    return [_normalize_entry(dict(entry)) for entry in entries]


def _normalize_entry(entry: dict[str, Any]) -> dict[str, Any]:
    if entry.get("_scope_") in ("mmengine", "mmdet"):
        del entry["_scope_"]
    if "checkpoint" in entry:
        entry.setdefault("type", "Pretrained")  # Swin and PVT do not require a type
    type_name = entry.get("type")
    if isinstance(type_name, type) and type_name.__name__ == "PretrainedInit":
        entry["type"] = "Pretrained"
    elif isinstance(type_name, str) and type_name.startswith(("mmengine.", "mmdet.")):
        entry["type"] = type_name.rpartition(".")[2].removesuffix("Init")
    return entry


def _parse_source(entry: Mapping[str, Any], submodule: str = "") -> WeightSource:
    if unknown_keys := entry.keys() - PRETRAINED_KEYS:
        raise make_unknown_name_error("key in an init_cfg of type 'Pretrained'", min(unknown_keys), PRETRAINED_KEYS)
    if not entry.get("checkpoint"):
        raise ZooError(f"The init_cfg {dict(entry)} requires checkpoint=FILE_OR_URL.")
    return WeightSource(str(entry["checkpoint"]), str(entry.get("prefix") or ""), submodule)
