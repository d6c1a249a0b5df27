# A small NICE with a frozen ResNet-18 and BERT, for about a hundred real images on a CPU.
_base_ = ["../_base_/datasets/png.py"]

model = dict(
    width=64,
    image=dict(size=256),
    backbone=dict(type="TimmBackbone", model_name="resnet18.a1_in1k", frozen=True),
    prompt_encoder=dict(type="HFTextEncoder", model_name="google-bert/bert-base-uncased", frozen=True),
    neck=dict(type="FPN"),
    head=dict(type="NICEHead", heads=4, ffn_ratio=4),
)
train = dict(steps=500, batch_size=4, augment=["Flip", "ScaleJitter", "ColorJitter"])
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05), clip_grad=dict(max_norm=5))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
