# TOIST with noun-pronoun distillation and masks. Training runs its four stages in order.
_base_ = ["toist-masks_r101_cocotasks.py"]

model = dict(neck=dict(type="PrototypeSwap"))
stages = [
    dict(config="toist-plain_r101_cocotasks"),
    dict(config="toist-teacher_r101_cocotasks"),
    dict(
        config="toist-student_r101_cocotasks",
        takes={"train.weights": "toist-plain_r101_cocotasks", "train.wrapper.teacher": "toist-teacher_r101_cocotasks"},
    ),
    dict(takes={"train.weights": "toist-student_r101_cocotasks"}),
]
