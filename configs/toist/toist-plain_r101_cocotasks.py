# TOIST's stage 1a: boxes from "dig hole with something", starting from MDETR.
_base_ = ["../_base_/datasets/cocotasks.py"]

model = dict(
    width=256,
    image=dict(size=800, max_size=1333),
    backbone=dict(
        type="TimmBackbone",
        model_name="resnet101.tv_in1k",
        freeze_norm=True,
        frozen=["body.conv1", "body.layer1"],
    ),
    prompt_encoder=dict(type="HFTextEncoder", model_name="FacebookAI/roberta-base", max_tokens=255),
    fusion=dict(type="JointEncoder"),
    head=dict(type="TOISTHead", masks=False),
)
train = dict(
    weights="weights/pretrained_resnet101_checkpoint.pth",
    epochs=60,
    batch_size=36,
    augment=["Crop", dict(type="ScaleJitter", smallest=0.6, steps=11)],
    ema=0.9998,
)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=5e-5, weight_decay=1e-4),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.2))),
    clip_grad=dict(max_norm=0.1),
    separate=dict(
        prompt_encoder=dict(
            optimizer=dict(type="AdamW", lr=1e-5, weight_decay=1e-4),
            param_scheduler=[
                dict(type="LinearLR", start_factor=1e-3, by_epoch=False, end=0.01),
                dict(type="LinearLR", start_factor=1, end_factor=0, by_epoch=False, begin=0.01),
            ],
        )
    ),
)
param_scheduler = [dict(type="StepLR", step_size=7, gamma=0.1)]
