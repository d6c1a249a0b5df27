# PASCAL-5i: train, val. Choose with -o dataset.fold=0..3 dataset.shots=N.
dataset = dict(name="pascal5i", root="data", readers=["Pascal5i"], test="val", metrics=["FewShotIoU"], fold=0)
