# The small CyCTR on a frozen DINOv2-small.
_base_ = ["cyctr-small_r50_coco20i.py"]

model = dict(backbone=dict(_delete_=True, type="HFBackbone", model_name="facebook/dinov2-small", frozen=True))
