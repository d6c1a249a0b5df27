# What UPSNet's recipes share. They are its authors' for a batch of 16.
model = dict(
    width=256,
    image=dict(bgr=True, mean=(102.9801, 115.9465, 122.7717), std=(1, 1, 1), antialias=False, pad_to=32),
    backbone=dict(
        type="mmdet.ResNet",
        depth=50,
        style="caffe",
        frozen=["body.conv1", "body.layer1"],
        init_cfg=dict(type="Pretrained", checkpoint="open-mmlab://detectron/resnet50_caffe"),
    ),
    neck=dict(type="FPN"),
    # The authors' weights were trained with their own anchors and RoIAlign.
    head=dict(type="UPSNetHead", box_convention="upsnet"),
)
train = dict(batch_size=16)
optim_wrapper = dict(
    optimizer=dict(type="SGD", lr=0.02, momentum=0.9, weight_decay=1e-4),
    paramwise_cfg=dict(bias_lr_mult=2, bias_decay_mult=0, norm_decay_mult=0),
)
