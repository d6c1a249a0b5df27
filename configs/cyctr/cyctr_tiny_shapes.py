# A tiny CyCTR on generated scenes, evaluated on classes that it never saw in training. It downloads nothing.
_base_ = ["../_base_/tiny.py", "../_base_/datasets/shapes_classes.py"]

# Without prior_skip, a backbone that starts from scratch learns to match colors, and never shapes.
model = dict(
    backbone=dict(output_stride=8, stem_width=8, channels=(16, 32, 16, 32), zero_init_last=False),
    prompt_encoder=dict(_delete_=True, type="SupportEncoder", dropout=0.0),
    head=dict(
        type="CyCTRHead",
        num_layers=1,
        heads=2,
        points=4,
        tokens=8,
        dropout=0.0,
        feature_dropout=0.0,
        prior_skip=True,
        cross_entropy_weight=3,
    ),
)
train = dict(steps=3000, batch_size=4, texts_per_image=4)
optim_wrapper = dict(optimizer=dict(lr=3e-3))
