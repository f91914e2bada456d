"""Detectors with their post-processing, and mixtures of experts."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opcarve
from cases.boxes import nms, roi_align
from cases.edge_cases import Fn
from native.csrc.sanitized import assert_clean, compile_sanitized
from native.harness import assert_equal, built, kinds


def detect(features, boxes, scores):
    likely = scores > 0.5
    boxes, scores = boxes[likely], scores[likely]
    kept = nms(boxes[:, 1:], scores, 1 / 3)
    pooled = [roi_align(features, boxes[kept], 0.25, 3, 2, *how) for how in ((-1, True), (2, False))]
    return scores[kept], *pooled


def scene(scale):
    """The boxes lie on a coarse grid and scores repeat, so that there are ties. Some boxes are empty or outside."""
    corners = torch.randint(-3, 8, (60, 2)) * 6.1
    boxes = torch.cat([torch.randint(2, (60, 1)), corners, corners + torch.randint(6, (60, 2)) * 6.1], 1)
    return torch.randn(2, 19, 9, 11), boxes, (torch.rand(60) * scale).round(decimals=1)


def test_a_threshold_then_suppression_then_pooling(tmp_path):
    torch.manual_seed(0)
    result = opcarve.build(Fn(detect), scene(1), out=tmp_path)
    assert not result.verification.skipped
    network = opcarve.load(tmp_path, threads=2)
    for inputs in map(scene, (9, 1, 0.57, 0.1)):
        assert_equal(network(*inputs), detect(*inputs), atol=2e-5)
    features, boxes, scores = scene(9)
    for column, value, message in (0, 2, "index 2 is out of range"), (3, 1e30, "a box is not finite, or its side"):
        with pytest.raises(opcarve.InputError, match=message):
            network(features, boxes.index_fill(1, torch.tensor(column), value), scores)
    assert_equal(network(features, boxes, scores), detect(features, boxes, scores), atol=2e-5)


class Experts(nn.Module):
    """One mixture, in each of the three ways that models write it."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(4, 24, 16).bfloat16())

    def forward(self, x, chosen):
        by_lists = x.new_zeros(x.shape[0], 24)
        for expert in range(2):
            (tokens,) = torch.where(chosen == expert)
            by_lists.index_add_(0, tokens, F.linear(x[tokens], self.weights[expert]))
        ends = (chosen[:, None] <= torch.arange(4)).sum(0, dtype=torch.int32)
        grouped = F.grouped_mm(x[chosen.argsort(stable=True)], self.weights.mT, offs=ends)
        return by_lists, grouped, torch.bmm(self.weights[chosen], x[:, :, None])


def tokens(chosen):
    return torch.randn(len(chosen), 16).bfloat16(), torch.tensor(chosen)


@torch.no_grad()
def test_experts_are_packed_once_and_chosen_at_run_time():
    torch.manual_seed(0)
    model = Experts()
    network = built(model, *tokens([0, 3, 1, 2, 1]), dynamic=["x:0=2..300", "chosen:0=2..300"])
    assert kinds(network).count("routed") == 2
    assert [weight["bytes"] for weight in network.manifest["weights"]].count(4 * 32 * 16 * 2) == 1
    for chosen in [3, 3], [1, 0, 1], [0] * 250 + [2] * 50, torch.randint(4, (77,)).tolist():
        inputs = tokens(chosen)
        assert_equal(network(*inputs), [output.float() for output in model(*inputs)], rtol=2e-2)


@pytest.mark.sweep
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@torch.no_grad()
def test_mixtral(implementation):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=99, num_hidden_layers=2, initializer_range=0.2, use_cache=False, **sizes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation).eval()
    network = built(model, torch.randint(99, (1, 7)), dynamic=["input_ids:1=1..40"])
    assert kinds(network).count("routed") == 4
    for length in range(1, 41):
        ids = torch.randint(99, (1, length))
        assert_equal(network(ids)["logits"], model(ids).logits)


@pytest.mark.sweep
@torch.no_grad()
def test_boxes_and_experts_are_clean_under_the_sanitizers(tmp_path):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(torch.randn(3, 6, 21))

        def forward(self, features, boxes, scores):
            detections = detect(features, boxes, scores)
            pooled = detections[1]
            return *detections, pooled.flatten(2) @ self.weights[pooled[:, 0, :, 0].argmax(1)]

    torch.manual_seed(0)
    model = Both()
    opcarve.build(model, scene(1), out=tmp_path)
    compile_sanitized(tmp_path, "address,undefined")
    for inputs in map(scene, (9, 0.57, 0.1)):
        assert_clean(tmp_path, inputs, model(*inputs))


class Detr(nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        name = "facebook/detr-resnet-50"
        self.model = transformers.AutoModelForObjectDetection.from_pretrained(name)
        self.processor = transformers.AutoImageProcessor.from_pretrained(name)

    def forward(self, pixels, sizes):
        return self.processor.post_process_object_detection(self.model(pixels), 0.05, sizes)


@pytest.mark.sweep
@torch.no_grad()
def test_detr_with_its_post_processing_is_one_build():
    def picture(height, width):
        return F.interpolate(torch.randn(1, 3, 4, 4), (height, width)), torch.tensor([[height, width]])

    torch.manual_seed(0)
    model = Detr().eval()
    network = built(model, *picture(160, 200), dynamic=["pixels:2=96..320", "pixels:3=96..320"])
    detection_counts = []
    for inputs in picture(160, 200), picture(97, 320), picture(256, 131):
        assert_equal(network(*inputs), expected := model(*inputs), rtol=1e-3)
        detection_counts.append(len(expected[0]["scores"]))
    assert np.ptp(detection_counts) > 0
