# COCO-Tasks: train, test.
# There is no validation split. The test split is evaluated during training, and no checkpoint is chosen by it.
dataset = dict(name="cocotasks", root="data/coco", readers=["COCOTasks"], val="test", metrics=["TaskAP"])
