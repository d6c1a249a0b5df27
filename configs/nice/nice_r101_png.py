# NICE as its authors' code computes it, which their released weights need.
_base_ = ["nice-paper_r101_png.py"]

model = dict(
    head=dict(
        queries="token",  # the code averages the word pieces' outputs, not their vectors
        attend="outside",  # it inverts the mask twice
        center="binary",  # it thresholds the mask before it takes the center
        box_stages="last",  # it localizes once
        box_frame="image",  # its box targets leave out the padding, though its centers do not
    )
)
