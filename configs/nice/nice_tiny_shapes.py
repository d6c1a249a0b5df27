# A tiny NICE on generated scenes with things, stuff and plurals. It downloads nothing.
_base_ = ["../_base_/tiny.py", "../_base_/datasets/shapes_narratives.py"]

model = dict(neck=dict(type="FPN"), head=dict(type="NICEHead", heads=2, ffn_ratio=2, dropout=0.0))
train = dict(steps=2600, texts_per_image=2)
