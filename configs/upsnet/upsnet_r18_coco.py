# A small UPSNet with ResNet-18, for a few real images on a CPU.
_base_ = ["../_base_/datasets/coco_panoptic.py"]

model = dict(
    width=64,
    image=dict(size=256, max_size=416, pad_to=32),
    classes="coco",
    backbone=dict(type="TimmBackbone", model_name="resnet18.a1_in1k", frozen=["body.conv1", "body.layer1"]),
    neck=dict(type="FPN", norm=True),
    head=dict(
        type="UPSNetHead", norm=True, anchor_scale=4, proposals=(300, 300), rois=64, mask_convs=2, stuff_area=512
    ),
)
train = dict(steps=600, batch_size=1)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.01),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1), conv_offset=dict(lr_mult=0.1))),
    clip_grad=dict(max_norm=5),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
