# What the tiny configs share: encoders that learn from scratch, and a short cosine schedule.
model = dict(
    width=32,
    image=dict(size=128),
    backbone=dict(type="TimmBackbone", model_name="test_resnet", pretrained=False),
    prompt_encoder=dict(type="WordEncoder"),
)
train = dict(batch_size=8, augment=["Flip"])
test = dict(batch_size=16)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=4e-3, weight_decay=0.01), clip_grad=dict(max_norm=5))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
