# NICE as its paper describes it, on Panoptic Narrative Grounding.
_base_ = ["../_base_/datasets/png.py"]

model = dict(
    width=256,
    image=dict(size=640, bgr=True, mean=(103.53, 116.28, 123.675), std=(1, 1, 1)),
    backbone=dict(type="mmdet.ResNet", depth=101, style="caffe", frozen=True),
    prompt_encoder=dict(type="HFTextEncoder", model_name="google-bert/bert-base-uncased"),
    neck=dict(type="FPN", frozen=True),
    head=dict(type="NICEHead"),
)
# The file is detectron2's Panoptic FPN R-101 3x. The paper does not give the number of epochs.
train = dict(weights="weights/model_final_cafdb1.pkl", epochs=15, batch_size=48)
optim_wrapper = dict(
    optimizer=dict(type="Adam", lr=1e-4),
    paramwise_cfg=dict(custom_keys=dict(prompt_encoder=dict(lr_mult=0.1))),
)
# Halved after 5 epochs, and 5e-7 from epoch 10.
param_scheduler = [
    dict(type="MultiStepLR", milestones=[5], gamma=0.5),
    dict(type="MultiStepLR", milestones=[10], gamma=0.01),
]
