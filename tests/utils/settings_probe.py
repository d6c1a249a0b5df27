"""Records the process-wide settings around an ``Inferencer``: ``settings_probe.py BERT PLUGIN OUTPUT_DIRECTORY``."""

import ctypes
import json
import logging
import os
import sys
from importlib import import_module
from pathlib import Path

import torch

# These libraries set environment variables when they are imported, whoever imports them.
PRELOADED_MODULES = ("cv2", "torch._dynamo", "transformers.modeling_utils")


def get_tf32_flags():
    backends = torch.backends
    scopes = (backends, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)
    flags = [scope.fp32_precision for scope in (*scopes, backends.mkldnn.matmul)]
    for get_legacy_flag in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            flags.append(get_legacy_flag())
        except RuntimeError:
            flags.append("inconsistent")
    return flags


def record_mallopt_lookups():
    lookups = []
    get_symbol = ctypes.CDLL.__getitem__

    def record_lookup(library, name):
        if name == "mallopt":
            lookups.append(name)
        return get_symbol(library, name)

    ctypes.CDLL.__getitem__ = record_lookup
    return lookups


def take_snapshot(mallopt_lookups):
    from transformers.utils import logging as transformers_logging

    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        "tf32": get_tf32_flags(),
        "log_levels": {logger.name: logger.level for logger in loggers if isinstance(logger, logging.Logger)},
        "verbosity": transformers_logging.get_verbosity(),
        "progress_bars": transformers_logging.is_progress_bar_enabled(),
        "environment": dict(os.environ),
        "recompile_limit": torch._dynamo.config.recompile_limit,
        "sys_path": list(sys.path),
        "mallopt_count": len(mallopt_lookups),
    }


def main(bert_directory, plugin, output_directory):
    for name in PRELOADED_MODULES:
        import_module(name)
    torch.set_float32_matmul_precision("high")
    mallopt_lookups = record_mallopt_lookups()
    snapshots = [take_snapshot(mallopt_lookups)]

    from PIL import Image

    from grounding_zoo import Inferencer, build_model

    snapshots.append(take_snapshot(mallopt_lookups))
    overrides = {"model.prompt_encoder.type": "HFTextEncoder", "model.prompt_encoder.model_name": bert_directory}
    weights = Path(output_directory, "weights.pth")
    torch.save(build_model("lgfpn_tiny_shapes", overrides).state_dict(), weights)
    inferencer = Inferencer("lgfpn_tiny_shapes", weights, overrides=overrides, plugins=[plugin])
    snapshots.append(take_snapshot(mallopt_lookups))
    image = Image.new("RGB", (64, 48))
    inferencer(image, "the red circle")
    snapshots.append(take_snapshot(mallopt_lookups))
    suspended_stream = inferencer.stream([image, image], "the red circle")
    next(suspended_stream)
    snapshots.append(take_snapshot(mallopt_lookups))
    Path(output_directory, "snapshots.json").write_text(json.dumps(snapshots))


if __name__ == "__main__":
    main(*sys.argv[1:])
