# A small LG-FPN on frozen SigLIP features, for a few hundred photographs on a CPU.
_base_ = ["../_base_/datasets/refcoco.py"]

model = dict(
    width=48,
    image=dict(size=224),
    backbone=dict(type="HFBackbone", model_name="google/siglip-base-patch16-224", out_indices=[6, 9, 12], frozen=True),
    prompt_encoder=dict(type="HFTextEncoder", model_name="google/siglip-base-patch16-224", frozen=True),
    fusion=dict(type="FiLMVGL", heads=2, ffn_ratio=2, dropout=0.0),
    neck=dict(type="LGFPN", depth=2),
    head=dict(type="CenterPointHead"),
)
# The cache holds every image and text, with their horizontal flips, so SigLIP sees each once.
train = dict(
    steps=1500, batch_size=12, texts_per_image=4, augment=[dict(type="Flip", english=True)], cache_mb=4000, keep=0
)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=2e-3, weight_decay=0.1), clip_grad=dict(max_norm=5))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
