# COCO-20i on the 2014 splits, as in most other work: train, val.
_base_ = ["coco20i.py"]

dataset = dict(name="coco20i_2014", readers=[dict(type="COCO20i", year=2014)])
