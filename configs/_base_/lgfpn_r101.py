# LG-FPN's model and recipe. projects/lgfpn/README.md lists what the paper leaves open.
model = dict(
    width=256,
    image=dict(size=640),
    # ImageNet weights: a backbone trained on COCO has seen RefCOCO's test images.
    backbone=dict(type="TimmBackbone", model_name="resnet101.tv_in1k"),
    prompt_encoder=dict(type="HFTextEncoder", model_name="google-bert/bert-base-uncased", max_tokens=20),
    fusion=dict(type="FiLMVGL"),
    neck=dict(type="LGFPN", depth=3),
    head=dict(type="CenterPointHead"),
)
train = dict(epochs=20, batch_size=8)
optim_wrapper = dict(
    optimizer=dict(type="Adam", lr=1e-4),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1), prompt_encoder=dict(lr_mult=0.1))),
)
param_scheduler = [dict(type="StepLR", step_size=10, gamma=0.5)]
