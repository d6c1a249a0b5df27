# The tiny TOIST's teacher, which receives the preferred classes' names.
_base_ = ["toist_tiny_shapes.py"]

captions = dict(type="NounCaptions")
