# A TOIST for boxes that starts from DETR's ResNet-50, for a few hundred real images on a CPU.
_base_ = ["../_base_/datasets/cocotasks.py"]

model = dict(
    width=256,
    image=dict(size=384, max_size=640),
    backbone=dict(type="TimmBackbone", model_name="resnet50", pretrained=False, frozen=True),
    prompt_encoder=dict(type="HFTextEncoder", model_name="FacebookAI/roberta-base", max_tokens=255, frozen=True),
    fusion=dict(type="JointEncoder", dropout=0.0),
    head=dict(type="TOISTHead", masks=False, dropout=0.0, threshold=0.5),
)
train = dict(weights="hf-hub:facebook/detr-resnet-50", steps=500, batch_size=1, texts_per_image=4)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=2e-5, weight_decay=1e-4),
    # Modules that DETR lacks are randomly initialized, and need a higher learning rate.
    paramwise_cfg=dict(
        custom_keys={name: dict(lr_mult=30) for name in ("token_logits", "fusion.text", "head.alignment")}
    ),
    clip_grad=dict(max_norm=0.1),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=20),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
