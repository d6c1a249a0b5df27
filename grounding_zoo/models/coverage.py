"""The check for missing, unexpected and mismatched keys, which all weight loaders share."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from grounding_zoo.errors import ZooError, format_truncated_list


@dataclass(frozen=True)
class Coverage:
    """How a state dict compares with a module."""

    matched: list[str]
    """Keys that both have, with equal shapes."""
    missing: list[str]
    """Required keys that the state dict lacks."""
    mismatched: dict[str, str]
    """Keys whose shapes differ, each with a description of both shapes."""
    unexpected: list[str]
    """Keys that the module lacks."""

    @property
    def is_complete(self) -> bool:
        return not (self.missing or self.mismatched or self.unexpected)

    def require_complete(self, source: str | Path, target: str, hint: str = "") -> None:
        """Raise a ``ZooError`` that lists every difference between the file ``source`` and the module ``target``."""
        if self.is_complete:
            return
        differences = {
            "Missing keys": self.missing,
            "Shape mismatches": list(self.mismatched.values()),
            "Unexpected keys": self.unexpected,
        }
        lines = [
            f"  {kind} ({len(keys):,}): {format_truncated_list(keys)}" for kind, keys in differences.items() if keys
        ]
        raise ZooError("\n".join([f"The weights in {source} do not match {target}.", *lines, hint]).rstrip())


def compute_coverage(module: nn.Module, state: Mapping[str, Tensor], optional: tuple[str, ...] = ()) -> Coverage:
    """Compare ``state`` with all of ``module.state_dict()``.

    Args:
        module: The module to load into.
        state: Tensors under the module's keys.
        optional: Prefixes of keys that either side may lack.
    """
    expected = module.state_dict()
    mismatched = {
        key: f"{key} is {list(state[key].shape)}, not {list(tensor.shape)}"
        for key, tensor in expected.items()
        if key in state and state[key].shape != tensor.shape and not _is_batch_counter(key)
    }
    return Coverage(
        matched=[key for key, tensor in expected.items() if key in state and state[key].shape == tensor.shape],
        missing=[key for key in expected if not (key in state or key.startswith(optional) or _is_batch_counter(key))],
        mismatched=mismatched,
        unexpected=[key for key in state if not (key in expected or key.startswith(optional))],
    )


def compute_pretrained_coverage(
    module: nn.Module, state: Mapping[str, Tensor], optional: tuple[str, ...] = ()
) -> Coverage:
    """Compare as ``compute_coverage`` does, for a file of a larger model that ``module`` is the first part of.

    Only learned tensors are required. A classifier, later stages and constant buffers in the file are not unexpected,
    but further submodules inside the module's stages are: ResNet-34 has every tensor of ResNet-18.
    """
    coverage = compute_coverage(module, state, optional)
    learned_keys = get_learned_tensors(module).keys()
    submodules = dict(module.named_modules(remove_duplicate=False))
    containers = [name for name, child in module.named_children() if isinstance(child, nn.Sequential | nn.ModuleList)]

    def is_inside_stage(key: str) -> bool:
        path = key.split(".")[:-1]
        if not path or path[0] not in submodules or ".".join(path) in submodules:
            return False
        is_later_stage = path[0] in containers[-1:] and ".".join(path[:2]) not in submodules
        return not is_later_stage

    return Coverage(
        coverage.matched,
        [key for key in coverage.missing if key in learned_keys],
        {key: description for key, description in coverage.mismatched.items() if key in learned_keys},
        [key for key in coverage.unexpected if is_inside_stage(key)],
    )


def get_learned_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and the norms' running statistics. The constructor computes the other buffers."""
    return {
        key: tensor
        for key, tensor in module.state_dict(keep_vars=True).items()
        if isinstance(tensor, nn.Parameter) or key.endswith(("running_mean", "running_var"))
    }


def find_prefix(keys: Collection[str], expected_keys: Collection[str], source: str | Path, min_count: int = 1) -> str:
    """Find the prefix under which ``keys`` contain the most of ``expected_keys``.

    Returns:
        The prefix with its final dot. It is empty unless a prefix matches at least ``min_count`` keys, and more keys
        than match without a prefix.

    Raises:
        ZooError: several prefixes match equally many keys.
    """
    expected = set(expected_keys)
    counts = Counter[str]()
    for key in keys:
        starts = [0, *(index + 1 for index, character in enumerate(key) if character == ".")]
        counts.update(key[:start] for start in starts if key[start:] in expected)
    best_count = max(counts.values(), default=0)
    if best_count < min_count or counts[""] == best_count:
        return ""
    prefixes = [prefix for prefix, count in counts.items() if count == best_count]
    if len(prefixes) > 1:
        candidates = format_truncated_list([repr(prefix) for prefix in prefixes])
        raise ZooError(
            f"The key prefix in {source} is ambiguous: each of {candidates} "
            f"matches {best_count:,} of {len(expected):,} tensors. Save the weights to load in a separate file."
        )
    return prefixes[0]


def select_prefix(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose keys start with ``prefix``, with the prefix removed."""
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}


def strip_prefix(state: Mapping[str, Tensor], module: nn.Module, source: str | Path) -> dict[str, Tensor]:
    """Select the prefix, if any, under which ``state`` has more than half of the learned tensors of ``module``."""
    learned_keys = get_learned_tensors(module).keys()
    return select_prefix(state, find_prefix(state.keys(), learned_keys, source, len(learned_keys) // 2 + 1))


def load_pretrained_state(
    module: nn.Module, state: Mapping[str, Tensor], source: str | Path, target: str, optional: tuple[str, ...] = ()
) -> None:
    """Load pretrained weights, or raise a ``ZooError`` and change nothing if they do not cover ``module``.

    Args:
        module: The module to load into.
        state: The tensors. Their keys may have any unambiguous prefix.
        source: The file or hub name, for error messages.
        target: A description of the module, for error messages.
        optional: Prefixes of the module's keys that keep their initial values if ``state`` lacks them.
    """
    state = strip_prefix(state, module, source)
    coverage = compute_pretrained_coverage(module, state, optional)
    coverage.require_complete(source, target)
    module.load_state_dict({key: state[key] for key in coverage.matched}, strict=False)


def _is_batch_counter(key: str) -> bool:
    return key.endswith("num_batches_tracked")
