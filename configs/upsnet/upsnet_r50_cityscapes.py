# UPSNet with ResNet-50 on Cityscapes: its authors' recipe.
_base_ = ["../_base_/upsnet_r50.py", "../_base_/datasets/cityscapes.py"]

model = dict(image=dict(size=1024, max_size=2048), classes="cityscapes")
train = dict(steps=12000, augment=["Flip", dict(type="ScaleJitter", smallest=800 / 1024, steps=8)])
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=1500),
    dict(type="MultiStepLR", milestones=[9000], by_epoch=False),
]
