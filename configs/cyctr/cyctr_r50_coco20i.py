# CyCTR with ResNet-50 on COCO-20i, as its authors' code computes it.
_base_ = ["../_base_/cyctr_r50.py", "../_base_/datasets/coco20i.py"]

seed = 321
train = dict(epochs=50, batch_size=32, augment=["Blur", "Flip", dict(type="RotatedCrop", scales=(0.8, 1.25))])
optim_wrapper = dict(optimizer=dict(lr=0.3))  # their config's 0.02, times 15
