# A study file: the plugin's neck against two built-in necks.
title = "GatedSum against LG-FPN"
config = "lgfpn_tiny_shapes"
overrides = {"train.steps": 300}
vary = {"model.neck.type": ["Average", "LGFPN", "GatedSum"]}
seeds = 3
