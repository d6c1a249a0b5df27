# A tiny UPSNet on generated scenes. It downloads nothing.
_base_ = ["../_base_/tiny.py", "../_base_/datasets/shapes_panoptic.py"]

model = dict(
    prompt_encoder=None,
    neck=dict(type="FPN"),
    head=dict(type="UPSNetHead", norm=True, anchor_scale=6, proposals=(60, 60), rois=24, mask_convs=2, stuff_area=256),
)
train = dict(steps=600, batch_size=4)
optim_wrapper = dict(optimizer=dict(lr=3e-3), paramwise_cfg=dict(custom_keys=dict(conv_offset=dict(lr_mult=0.1))))
