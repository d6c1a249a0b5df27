# The tiny TOIST with distillation. Training runs the plain model and the teacher first.
_base_ = ["toist_tiny_shapes.py"]

model = dict(neck=dict(type="PrototypeSwap", bank_size=256))
train = dict(steps=500, wrapper=dict(type="NounPronounDistillation"))
optim_wrapper = dict(optimizer=dict(lr=3e-4))
stages = [
    dict(config="toist_tiny_shapes"),
    dict(config="toist-teacher_tiny_shapes"),
    dict(takes={"train.weights": "toist_tiny_shapes", "train.wrapper.teacher": "toist-teacher_tiny_shapes"}),
]
