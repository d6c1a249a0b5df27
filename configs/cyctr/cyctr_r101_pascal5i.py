# CyCTR with ResNet-101 on PASCAL-5i, as its authors' code computes it.
_base_ = ["cyctr_r50_pascal5i.py"]

model = dict(backbone=dict(model_name="resnet101s"))
train = dict(weights="weights/resnet101_v2.pth")
