# CyCTR with ResNet-50 on PASCAL-5i, as its authors' code computes it.
_base_ = ["../_base_/cyctr_r50.py", "../_base_/datasets/pascal5i.py"]

seed = 123
