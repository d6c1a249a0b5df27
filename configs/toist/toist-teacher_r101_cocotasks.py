# TOIST's stage 1b: the teacher, which receives the preferred classes' names.
_base_ = ["toist-plain_r101_cocotasks.py"]

captions = dict(type="NounCaptions")
