# A small LG-FPN with ResNet-18 and a frozen BERT, for a few hundred real sentences on a CPU.
_base_ = ["../_base_/lgfpn_r101.py", "../_base_/datasets/refcoco.py"]

model = dict(
    width=64,
    image=dict(size=256),
    backbone=dict(model_name="resnet18.a1_in1k"),
    prompt_encoder=dict(frozen=True),
    neck=dict(depth=2),
)
train = dict(epochs=30, batch_size=4, texts_per_image=4)
optim_wrapper = dict(optimizer=dict(lr=1e-3), clip_grad=dict(max_norm=5))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
