# TOIST's stage 2: distillation. Give stage 1a as --weights, and 1b as train.wrapper.teacher.
_base_ = ["toist-plain_r101_cocotasks.py"]

model = dict(neck=dict(type="PrototypeSwap"))
train = dict(
    weights="work_dirs/toist-plain_r101_cocotasks/last.pth",
    wrapper=dict(type="NounPronounDistillation", teacher="work_dirs/toist-teacher_r101_cocotasks/last.pth"),
    batch_size=18,
)
