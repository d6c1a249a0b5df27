# CyCTR's tables. Class mIoU is known for the benchmarks; FB-IoU and the ablations' numbers are not.
_mini = dict(
    config="cyctr_tiny_shapes",
    overrides={"train.steps": 900, "dataset.episodes": 500},
    schedule="Each trains for 900 steps, and is scored on 500 episodes.",
)
_README = "the README of YanFangCS/CyCTR-Pytorch at 1a06183"
_HMNET = "Tables 1 and 2 of the HMNet paper, which quotes CyCTR"


def _make_fold_rows(data, depth, shots, mious, source, **row_fields):
    return [
        dict(
            name=f"R{depth}, {shots}-shot, fold {fold}",
            group=f"R{depth}, {shots}-shot",
            config=f"cyctr_r{depth}_{data}",
            overrides={"dataset.fold": fold, "dataset.shots": shots},
            weights=f"cyctr_{data}_r{depth}_{shots}shot_fold{fold}.pth" if source == _README else None,
            published=dict(miou=miou),
            source=source,
            # The authors ship no config for 5 shots.
            reconstructed=shots > 1,
            **(row_fields or dict(mini=dict(name=f"{shots}-shot, fold {fold}", group=f"{shots}-shot"))),
        )
        for fold, miou in enumerate(mious)
    ]


def _make_published_means(*mious):
    groups = [f"R{depth}, {shots}-shot" for depth in (50, 101) for shots in (1, 5)]
    return {group: dict(miou=miou) for group, miou in zip(groups, mious, strict=False)}


_deeper = dict(mini="it is about a deeper pretrained backbone")
pascal = dict(
    title="PASCAL-5i",
    config="cyctr_r50_pascal5i",
    rows=_make_fold_rows("pascal5i", 50, 1, [65.7, 71.0, 59.5, 59.7], _README)
    + _make_fold_rows("pascal5i", 50, 5, [69.3, 73.5, 63.8, 63.5], _README)
    + _make_fold_rows("pascal5i", 101, 1, [67.2, 71.1, 57.6, 59.0], _README, **_deeper)
    + _make_fold_rows("pascal5i", 101, 5, [71.0, 75.0, 58.5, 65.0], _README, **_deeper),
    published_means=_make_published_means(64.0, 67.5, 63.7, 67.4),
    mini=_mini,
)
# At the mini scale its rows would be those above.
coco = dict(
    title="COCO-20i",
    config="cyctr_r50_coco20i",
    rows=_make_fold_rows("coco20i", 50, 1, [38.9, 43.0, 39.6, 39.8], _HMNET)
    + _make_fold_rows("coco20i", 50, 5, [41.1, 48.9, 45.2, 47.0], _HMNET),
    published_means=_make_published_means(40.3, 45.6),
)


def _make_row(name, **head):
    return dict(name=name, overrides={f"model.head.{key}": value for key, value in head.items()}, reconstructed=True)


_shared = dict(config="cyctr_r50_pascal5i", mini=_mini)
_full_model = dict(
    name="CyCTR", weights="cyctr_pascal5i_r50_1shot_fold0.pth", published=dict(miou=65.7), source=_README
)
parts = dict(
    _shared,
    title="The transformer's parts",
    rows=[
        _full_model,
        _make_row("no transformer", transformer=False),
        _make_row("no self-alignment", self_alignment=False),
        _make_row("no cross-alignment", cross_alignment=False),
        _make_row("no cycle check", cycle=False),
        _make_row("no FFN", ffn=False),
        _make_row("no auxiliary loss", aux_weight=0),
    ],
)
sizes = dict(
    _shared,
    title="Layers, width and tokens",
    rows=[
        _full_model,
        _make_row("3 layers", num_layers=3),
        dict(name="half as wide again", overrides={"model.width": 384}, mini=dict(overrides={"model.width": 48})),
        dict(_make_row("twice the tokens", tokens=600), mini=dict(overrides={"model.head.tokens": 16})),
    ],
)
release = dict(
    _shared,
    title="What the authors' code does beyond the paper",
    rows=[
        dict(_full_model, name="as released", mini=dict(overrides={"model.head.token_flags": "released"})),
        _make_row("each token's own label", token_flags="own"),
        dict(
            _make_row("Dice without void", dice_on_void="ignored"),
            mini=dict(overrides={"model.head.token_flags": "released", "model.head.dice_on_void": "ignored"}),
        ),
        dict(
            name="the config's SGD rate",
            overrides={"optim_wrapper.optimizer.lr": 0.0025},
            reconstructed=True,
            mini="the tiny model trains with AdamW",
        ),
        dict(
            _full_model,
            name="scored on the canvas",
            at_test={"dataset.metrics.0.size": "canvas"},
            published={},
            mini=dict(overrides={"model.head.token_flags": "released"}),
        ),
    ],
)
