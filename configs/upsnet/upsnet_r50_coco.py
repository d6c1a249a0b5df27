# UPSNet with ResNet-50 on COCO: its authors' recipe.
_base_ = ["../_base_/upsnet_r50.py", "../_base_/datasets/coco_panoptic.py"]

model = dict(
    image=dict(size=800, max_size=1333),
    classes="coco",
    neck=dict(global_context=True),
    head=dict(semantic_layers=3, semantic_weight=0.2, roi_weight=0.04, panoptic_weight=0.1, stuff_area=4096),
)
train = dict(steps=90000, augment=["Flip"])
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=1500),
    dict(type="MultiStepLR", milestones=[60000, 80000], by_epoch=False),
]
