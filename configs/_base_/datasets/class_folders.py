# Your own few-shot data in --data-root: a directory of images and masks for each class.
dataset = dict(
    name="class_folders", root=".", readers=["ClassFolders"], val="test", metrics=["FewShotIoU"], fold=0, min_pixels=1
)
