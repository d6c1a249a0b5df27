# A tiny TOIST on generated scenes, which learns boxes and masks together. It downloads nothing.
_base_ = ["../_base_/tiny.py", "../_base_/datasets/shapes_tasks.py"]

# position_in_values and queries_in_state let it learn boxes in minutes, with no pretraining.
model = dict(
    width=64,
    backbone=dict(output_stride=16),
    prompt_encoder=dict(max_tokens=255),
    fusion=dict(type="JointEncoder", num_layers=2, heads=4, ffn_ratio=2, dropout=0.0, position_in_values=True),
    head=dict(
        type="TOISTHead",
        num_queries=10,
        num_layers=2,
        heads=4,
        ffn_ratio=2,
        dropout=0.0,
        threshold=0.5,
        queries_in_state=True,
    ),
)
train = dict(steps=2500, texts_per_image=4, ema=0.99)
optim_wrapper = dict(optimizer=dict(lr=1.5e-3))
