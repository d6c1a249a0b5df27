# Pretrained: finds what a phrase describes in a photograph, among objects of COCO's 80 classes.
_base_ = ["../_base_/datasets/refcoco.py"]

model = dict(
    width=96,
    # The canvas only gives coordinates: the detector and SigLIP preprocess the original image.
    image=dict(size=128),
    backbone=dict(
        type="DetectorProposals",
        model_name="facebook/detr-resnet-50",
        encoder=dict(model_name="google/siglip-base-patch16-224"),
        frozen=True,
    ),
    prompt_encoder=dict(type="PhraseEncoder", model_name="google/siglip-base-patch16-224", frozen=True),
    head=dict(type="RankerHead", pretrained=True),
)
dataset = dict(
    readers=[
        dict(type="Refer", name="refcoco", splitter="unc"),
        dict(type="TransVGLists", name="unc"),
        dict(type="MDETRJson", name="refcoco"),
        dict(type="LayoutLines"),
    ]
)
# The recipe of the shipped weights, for layouts. On photographs, each image also costs a pass of both encoders.
train = dict(
    steps=4000, batch_size=32, texts_per_image=8, augment=["Flip"], keep=0, save_every=2000, validate_every=4000
)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=2e-3, weight_decay=0.05), clip_grad=dict(max_norm=1))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=100),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
