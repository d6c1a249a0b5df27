# TOIST without distillation, with masks. Training runs its two stages in order.
_base_ = ["toist-masks_r101_cocotasks.py"]

stages = [
    dict(config="toist-plain_r101_cocotasks"),
    dict(takes={"train.weights": "toist-plain_r101_cocotasks"}),
]
