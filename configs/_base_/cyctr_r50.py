# CyCTR as its authors' fixed release computes it, with the recipe for PASCAL-5i.
model = dict(
    width=256,
    # Their test transform, and their inverse resize, which ignores the rounding to 8.
    image=dict(size=473, canvas=(473, 473), multiple=8, antialias=False, test_padding="black", map_back="canvas"),
    backbone=dict(type="TimmBackbone", model_name="resnet50s", output_stride=8, pretrained=False, frozen=True),
    prompt_encoder=dict(type="SupportEncoder"),
    # Their code reads a sampled token's label from another position, and the published numbers come from that.
    head=dict(type="CyCTRHead", token_flags="released"),
)
# The file is PFENet's deep-stem ResNet, trained on ImageNet.
train = dict(
    weights="weights/resnet50_v2.pth",
    epochs=200,
    batch_size=4,
    augment=["Blur", "Flip", "RotatedCrop"],
)
optim_wrapper = dict(
    # Their config says 0.0025, which their code multiplies by 15.
    optimizer=dict(type="SGD", lr=0.0375, momentum=0.9, weight_decay=1e-4),
    separate={
        "head.transformer": dict(
            optimizer=dict(type="AdamW", lr=1e-4, weight_decay=0.01), paramwise_cfg=dict(bias_decay_mult=0)
        )
    },
)
param_scheduler = [dict(type="PolyLR", power=0.9, by_epoch=False)]
