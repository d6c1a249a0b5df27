"""UPSNet's layers, losses and panoptic fusion against reference implementations."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from grounding_zoo import build_model
from grounding_zoo.models import Level, Wiring
from grounding_zoo.models.heads.upsnet import fusion, losses
from grounding_zoo.models.heads.upsnet.instance_logits import expand_window, paste_mask_logits
from grounding_zoo.models.layers import deformable
from grounding_zoo.models.layers.deformable import DeformableConv2d
from grounding_zoo.models.layers.kronecker import KroneckerConv2d
from grounding_zoo.models.layers.roi_align import roi_align
from grounding_zoo.models.necks import BottomUpFPN
from grounding_zoo.structures.masks import paste_mask_in_image
from tests.helpers import REPOSITORY, make_pyramid

sys.path.append(str(REPOSITORY / "projects/upsnet"))
import plain_form

TINY_CONFIG = "upsnet_tiny_shapes"
SEEDS = st.integers(0, 9999)


def append_gradients(output, inputs):
    return output, *torch.autograd.grad(output.sin().sum(), inputs)


@given(
    SEEDS,
    st.integers(1, 7).flatmap(lambda r1: st.tuples(st.just(r1), st.integers(1, r1))),
    st.sampled_from([1, 3, 5]),
    st.tuples(st.integers(1, 23), st.integers(1, 23)),
    st.booleans(),
    st.booleans(),
    st.integers(1, 2),
)
def test_kronecker_conv_matches_explicit_kernel(seed, factors, kernel_size, size, centered, average, stride):
    torch.manual_seed(seed)
    r1, r2 = factors
    conv = KroneckerConv2d(
        2, 3, kernel_size, stride, kernel_size // 2, r1=r1, r2=r2, centered=centered, average=average
    ).double()
    maps = torch.randn(2, 2, *size, dtype=torch.float64, requires_grad=True)
    block = torch.zeros(r1, r1).double()
    block[:r2, :r2] = 1 / r2**2 if average else 1
    before = kernel_size // 2 * r1 + ((r2 - 1) // 2 if centered else 0)
    padded = F.pad(maps, (before, kernel_size * r1 - 1 - before) * 2)
    expected = F.conv2d(padded, torch.kron(conv.weight, block[None, None]), conv.bias, stride)
    inputs = maps, conv.weight, conv.bias
    torch.testing.assert_close(
        append_gradients(conv(maps), inputs), append_gradients(expected, inputs), atol=1e-10, rtol=0
    )


@given(SEEDS, st.integers(1, 9), st.integers(1, 9), st.integers(1, 2), st.integers(1, 2))
def test_deformable_conv_matches_torchvision(seed, height, width, stride, dilation):
    torch.manual_seed(seed)
    conv = deformable.DeformableConv2d(3, 4, 3, stride, dilation, dilation)
    for parameter in conv.conv_offset.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    maps = torch.randn(2, 3, height, width, requires_grad=True)
    inputs = (maps, *conv.parameters())
    expected = plain_form.run_torchvision_conv(conv, maps)
    torch.testing.assert_close(
        append_gradients(conv(maps), inputs), append_gradients(expected, inputs), atol=1e-4, rtol=1e-4
    )
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(deformable, "CHUNK_ELEMENTS", 700)
        torch.testing.assert_close(conv(maps), expected, atol=1e-5, rtol=0)


@given(SEEDS, st.integers(0, 6), st.booleans())
def test_roi_align_matches_torchvision(seed, count, aligned):
    torch.manual_seed(seed)
    maps = torch.randn(2, 3, 7, 11, requires_grad=True)
    image_index = torch.randint(2, (count,))
    corners = torch.rand(count, 2) * 12 - 3
    boxes = torch.cat([corners, corners + torch.rand(count, 2) ** 2 * 9], dim=1)
    expected = ops.roi_align(maps, torch.cat([image_index[:, None], boxes], dim=1), 3, 1.0, 2, aligned)
    actual = roi_align(maps, image_index, boxes, 3, aligned)
    torch.testing.assert_close(append_gradients(actual, [maps]), append_gradients(expected, [maps]), atol=1e-4, rtol=0)


@given(SEEDS)
def test_paste_mask_matches_mmdet(seed):
    from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask

    torch.manual_seed(seed)
    grid = torch.rand(1, 1, 4, 4)
    corner = torch.rand(2) * 30 - 5
    box = torch.cat([corner, corner + 1 + torch.rand(2) * 25])
    expected = _do_paste_mask(grid, box[None], 30, 40, skip_empty=False)[0][0].numpy()
    is_unambiguous = abs(expected - 0.5) > 1e-4
    np.testing.assert_array_equal(
        paste_mask_in_image(grid[0, 0].numpy(), box.tolist(), (30, 40))[is_unambiguous], expected[is_unambiguous] >= 0.5
    )


def test_bottom_up_fpn_matches_worked_example():
    """With every conv the identity: PL = 1, 11, 111 and PR = 111, 110, 100."""
    wiring = Wiring({f"p{n}": Level(1, 2**n) for n in (3, 4, 5)}, 1, (32, 32))
    neck = BottomUpFPN(wiring)
    for conv in (module for module in neck.modules() if isinstance(module, torch.nn.Conv2d)):
        torch.nn.init.dirac_(conv.weight)
        torch.nn.init.zeros_(conv.bias)
    maps = [torch.full((1, 1, side, side), value) for side, value in ((4, 1.0), (2, 10.0), (1, 100.0))]
    outputs = neck.prepare(make_pyramid(wiring, maps)).maps.values()
    assert [output.unique().tolist() for output in outputs] == [[112], [121], [211]]


def make_random_scene(seed, count, num_stuff_classes=3):
    """Round the logits to produce ties, and shift them so that instances can win outside their boxes."""
    torch.manual_seed(seed)
    logits = (torch.randn(num_stuff_classes + 2, 6, 8) * 2).round() - seed % 3
    corners = torch.rand(count, 2) * torch.tensor([28, 20])
    boxes = torch.cat([corners, (corners + 1 + torch.rand(count, 2) * 20).minimum(torch.tensor([32, 24]))], dim=1)
    masks = F.interpolate(torch.randn(1, count + 1, 3, 3) * 3, 28, mode="bilinear")[0, 1:]
    return logits, boxes, torch.randint(2, (count,)), masks


def paste_instances(boxes, labels, masks):
    return [
        paste_mask_logits((box - torch.tensor([0, 0, 1, 1])).tolist(), int(label), mask, (24, 32))
        for box, label, mask in zip(boxes, labels, masks, strict=True)
    ]


@pytest.fixture(scope="module")
def head():
    return build_model(TINY_CONFIG, {"model.classes": [(n, str(n), n >= 3) for n in range(5)]}).head


@given(SEEDS, st.integers(0, 7), st.sampled_from([0.7, 1]))
def test_chunked_fusion_matches_dense_logits(head, seed, count, keep_fraction):
    head.keep_fraction = keep_fraction
    scene = make_random_scene(seed, count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusion, "UPSAMPLE_CHUNK_ELEMENTS", 1)
        (actual, kept), classes = head.fuse(*scene)
    (expected, expected_kept), expected_classes = plain_form.fuse_dense_logits(head, *scene)
    assert (
        kept == expected_kept and torch.equal(actual.long(), expected) and torch.equal(classes.long(), expected_classes)
    )


@given(SEEDS, st.integers(1, 7), st.sampled_from(["zero", "neg_inf"]))
def test_sigmoid_fusion_matches_dense_reference(seed, count, outside):
    logits, *instances = make_random_scene(seed, count)
    semantic = F.interpolate(logits[None], scale_factor=4, mode="bilinear")[0]
    pasted = paste_instances(*instances)
    actual, kept = fusion.fuse_panoptic("sigmoid", fusion.UpsampledLogits(logits, 3, 4), pasted, True, outside)
    planes = list(semantic[:3])
    for instance in (pasted[index] for index in kept):
        a, b = semantic[3 + instance.label][instance.window], 4 * instance.mask
        planes.append(torch.full((24, 32), 0.0 if outside == "zero" else -torch.inf))
        planes[-1][instance.window] = (a.sigmoid() + b.sigmoid()) * (a + b)
    best, classes = torch.stack(planes).argmax(0), semantic.argmax(0)
    assert torch.equal(actual.long(), torch.where(best >= 3, best, torch.where(classes < 3, classes, -1)))


@given(SEEDS, st.integers(1, 7))
def test_heuristic_fusion_matches_mmdet(seed, count):
    from mmdet.models import HeuristicFusionHead
    from mmengine.structures import InstanceData

    logits, boxes, labels, masks = make_random_scene(seed, count)
    pasted = paste_instances(boxes, labels, masks)
    actual, kept = fusion.fuse_panoptic("heuristic", fusion.UpsampledLogits(logits, 3, 4), pasted, True, "zero")
    dense = torch.stack([expand_window(instance.mask, instance.window, (24, 32)) > 0 for instance in pasted])
    instances = InstanceData(bboxes=boxes, scores=-torch.arange(count), labels=labels, masks=dense)
    ids, kept_labels = HeuristicFusionHead(2, 3)._lay_masks(instances, 0.5)
    assert torch.equal((actual - 2).clamp(min=0).long(), ids) and torch.equal(labels[kept], kept_labels)


def test_roi_loss_matches_worked_example():
    """The box's left half is class 0 and its right half void, which adds nothing but is counted."""
    labels = torch.tensor([[[1, 0, 0, 255, 255, 1]] * 4], dtype=torch.uint8)
    pooled = torch.tensor([3.0, 1.0]).log().view(1, 2, 1, 1).expand(1, 2, 2, 2)
    loss = losses.roi_loss(pooled, labels, torch.tensor([0]), torch.tensor([[0.8, 0.0, 4.2, 3.0]]))
    assert float(loss) == pytest.approx(-np.log(0.75) / 2)


@pytest.mark.parametrize("branch", [None, {"combine": "sum"}, {"combine": "concat", "r1": [2, 3, 4, 5], "r2": 2}])
def test_per_level_classifier_matches_concatenated_classifier(branch):
    head = build_model(
        TINY_CONFIG, {"model.head.kronecker": bool(branch), "model.head.kronecker_branch": branch}
    ).head.semantic
    maps = [torch.randn(2, 32, 16 // 2**n, 24 // 2**n) for n in range(4)]
    torch.testing.assert_close(head(maps), plain_form.classify_concatenated_levels(head, maps), atol=1e-5, rtol=0)


def test_fpn_called_directly_does_not_consume_its_input():
    wiring = Wiring({f"p{n}": Level(2, 2**n) for n in (3, 4)}, 4, (32, 32))
    pyramid = make_pyramid(wiring, [torch.zeros(1, 2, side, side) for side in (4, 2)])
    with torch.no_grad():
        assert list(BottomUpFPN(wiring).prepare(pyramid).maps) == list(pyramid.maps) == ["p3", "p4"]


def test_deformable_conv_in_bf16_is_close_to_fp32():
    torch.manual_seed(0)
    conv = DeformableConv2d(16, 8, 3, padding=1)
    maps = torch.randn(1, 16, 40, 300, requires_grad=True)
    results = []
    conv.conv_offset.bias.data = torch.randn(18).bfloat16().float()
    for use_autocast in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=use_autocast):
            output = conv(maps).float()
        results.append(
            [output, *torch.autograd.grad(output.square().sum(), [maps, conv.weight, conv.conv_offset.weight])]
        )
    for exact, rounded in zip(*results, strict=True):
        assert (exact - rounded).norm() < 0.02 * exact.norm()
