# UPSNet with the bottom-up path and the Kronecker branch, on Cityscapes. It is our reconstruction.
_base_ = ["upsnet_r50_cityscapes.py"]

# The two changes are neck.bottom_up and head.kronecker. With both off, this is the baseline with GroupNorm.
model = dict(
    neck=dict(type="BottomUpFPN", bottom_up=True, norm=True),
    head=dict(kronecker=True, norm=True, box_convention="mmdet"),
)
train = dict(steps=48000, batch_size=4)
optim_wrapper = dict(optimizer=dict(lr=0.005))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=1500),
    dict(type="MultiStepLR", milestones=[36000], by_epoch=False),
]
