# A small CyCTR on a frozen ResNet-50 from the hub, for a few hundred real images on a CPU.
_base_ = ["../_base_/datasets/coco20i_2014.py"]

model = dict(
    width=32,
    image=dict(size=224),
    backbone=dict(type="TimmBackbone", model_name="resnet50.tv_in1k", output_stride=8, frozen=True),
    prompt_encoder=dict(type="SupportEncoder"),
    head=dict(
        type="CyCTRHead",
        num_layers=1,
        heads=2,
        points=4,
        tokens=50,
        aux_weight=0,
        prior_skip=True,
        dice_over="batch",
        cross_entropy_weight=0.1,
    ),
)
dataset = dict(episodes=1000)
# The cache holds every training image and its horizontal flip, so the backbone sees each once.
train = dict(steps=300, batch_size=8, ema=0.98, augment=["Flip"], cache_mb=8000)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=3e-3, weight_decay=0.05), clip_grad=dict(max_norm=5))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
