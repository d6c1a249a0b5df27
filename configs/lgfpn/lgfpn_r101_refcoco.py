# LG-FPN with ResNet-101 and BERT on RefCOCO: the paper's recipe.
_base_ = ["../_base_/lgfpn_r101.py", "../_base_/datasets/refcoco.py"]
