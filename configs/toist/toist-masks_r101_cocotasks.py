# TOIST's stage 3: the mask head, on the frozen detector given as --weights.
_base_ = ["toist-plain_r101_cocotasks.py"]

model = dict(
    head=dict(masks=True, aux_loss=False, align=False),
    train_only=["head.mask_head"],
    frozen_dropout=True,  # as in the authors' code
)
train = dict(weights="work_dirs/toist-plain_r101_cocotasks/last.pth", batch_size=12)
