"""Selects the modules that do not train, and sets their mode."""

from collections.abc import Sequence

from torch import nn

from grounding_zoo.errors import make_unknown_name_error


def find_modules_to_freeze(model: nn.Module, train_only: Sequence[str]) -> list[str]:
    """Return the outermost modules that are unrelated to every module in ``train_only``. If that is empty, none."""
    names = [name for name, _ in model.named_modules() if name not in ("", "normalize", "neck_output")]
    if unknown_names := sorted(set(train_only) - set(names)):
        raise make_unknown_name_error("module in model.train_only", unknown_names[0], names)
    ancestors = {".".join(name.split(".")[:depth]) for name in train_only for depth in range(name.count(".") + 1)}
    return [name for name in names if name.rpartition(".")[0] in ancestors and name not in {*ancestors, *train_only}]


def set_frozen_mode(frozen_module: nn.Module, keep_dropout: bool) -> None:
    """Stop a frozen module's batch norms from updating, and turn off its dropout unless ``keep_dropout`` is set."""
    for module in frozen_module.modules():
        is_recurrent = isinstance(module, nn.RNNBase)  # cuDNN has no backward pass for an RNN in eval mode
        if isinstance(module, nn.BatchNorm2d) or not (keep_dropout or is_recurrent):
            module.training = False
