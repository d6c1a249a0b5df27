# LG-FPN with ResNet-101 and BERT on ReferItGame: the paper's recipe.
_base_ = ["../_base_/lgfpn_r101.py", "../_base_/datasets/referit.py"]
