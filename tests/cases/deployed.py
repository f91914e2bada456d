"""Small models that pin kinds of fault from public deployment reports. The code and values are our own.

A factory is seeded. `dynamic` is the argument of `opcarve.build`. A model is run on `args` and then on each of
`others`, in that order and without a reset, and must give eager's answers each time.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Case:
    model: nn.Module
    args: tuple[Any, ...]
    dynamic: dict[str, tuple[int, int]] | None = None
    others: list[tuple[Any, ...]] = field(default_factory=list)


CASES: dict[str, Callable[[], Case]] = {}
randn = torch.randn


def case(make: Callable[[], Case]) -> Callable[[], Case]:
    def seeded() -> Case:
        torch.manual_seed(sum(make.__name__.encode()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return make()

    CASES[make.__name__] = seeded
    return seeded


def images(*sizes: tuple[int, int], channels: int = 3) -> list[tuple[torch.Tensor]]:
    return [(randn(1, channels, h, w),) for h, w in sizes]


def hw(low: int, high: int) -> dict[str, tuple[int, int]]:
    return {"x:2": (low, high), "x:3": (low, high)}


def padding_mask(lengths: list[int], size: int) -> torch.Tensor:
    return torch.arange(size) >= torch.tensor(lengths)[:, None]


@case
def batch_bare_squeeze():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(3, 6, 3), nn.Linear(6, 4)

        def forward(self, x):
            return self.head(F.adaptive_avg_pool2d(self.conv(x), 1).squeeze()).softmax(-1)

    return Case(Net().eval(), (randn(3, 3, 7, 7),), {"x:0": (1, 6)}, [(randn(n, 3, 7, 7),) for n in (6, 1)])


class PadThenCrop(nn.Module):
    def __init__(self, only_if_needed):
        super().__init__()
        self.only_if_needed = only_if_needed
        self.down, self.up = nn.Conv2d(3, 5, 4, 4), nn.Conv2d(5, 48, 1)

    def forward(self, x):
        h, w = x.shape[2:]
        below, right = (4 - h % 4) % 4, (4 - w % 4) % 4
        if not self.only_if_needed or below or right:
            x = F.pad(x, (0, right, 0, below), mode="reflect")
        return (x + F.pixel_shuffle(self.up(self.down(x).relu()), 4))[:, :, :h, :w]


@case
def pad_to_multiple():
    return Case(PadThenCrop(False).eval(), (randn(1, 3, 13, 18),), hw(8, 40), images((16, 16), (9, 40), (31, 23)))


@case
def pad_to_multiple_if_needed():
    return Case(PadThenCrop(True).eval(), (randn(1, 3, 16, 20),), hw(8, 40), images((24, 12), (9, 40), (31, 23)))


@case
def same_padding_from_ceil():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList([nn.Conv2d(3, 4, 3, 2), nn.Conv2d(4, 4, 5, 2, groups=4)])

        def forward(self, x):
            for conv in self.convs:
                k = conv.kernel_size[0]
                y, z = (max((math.ceil(n / 2) - 1) * 2 + k - n, 0) for n in x.shape[2:])
                x = F.silu(conv(F.pad(x, [z // 2, z - z // 2, y // 2, y - y // 2])))
            return x

    return Case(Net().eval(), (randn(1, 3, 20, 26),), hw(9, 48), images((21, 21), (9, 48), (34, 15)))


class Recurrent(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn, self.out = rnn, nn.Linear(rnn.hidden_size * (1 + rnn.bidirectional), 3)

    def forward(self, x):
        return self.out(self.rnn(x)[0])


@case
def lstm_any_length():
    model = Recurrent(nn.LSTM(5, 6, batch_first=True, bidirectional=True)).eval()
    return Case(model, (randn(1, 7, 5),), {"x:1": (1, 24)}, [(randn(1, n, 5),) for n in (3, 24, 1)])


@case
def packed_sequences():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(4, 5, batch_first=True)

        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            return nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True, total_length=6)[0]

    return Case(
        Net().eval(), (randn(3, 6, 4), torch.tensor([4, 6, 2])), None, [(randn(3, 6, 4), torch.tensor([1, 3, 5]))]
    )


@case
def relative_shift_by_strides():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.sub, self.table = nn.Conv1d(5, 8, 3, 2), nn.Parameter(randn(63, 8))

        def forward(self, x, lengths):
            y = self.sub(x.transpose(1, 2)).transpose(1, 2)
            n, t, _ = y.shape
            wide = (y @ self.table[32 - t : 31 + t].T).contiguous()
            shifted = wide.as_strided((n, t, t), (wide.stride(0), wide.stride(1) - 1, 1), t - 1)
            hidden = torch.arange(t) >= ((lengths - 1) // 2)[:, None]
            return (y @ y.transpose(1, 2) + shifted).masked_fill(hidden[:, None], -1e4).softmax(-1) @ y

    others = [(randn(2, t, 5), torch.tensor([t, short])) for t, short in ((6, 4), (33, 9), (60, 41))]
    return Case(Net().eval(), (randn(2, 14, 5), torch.tensor([14, 9])), {"x:1": (5, 60)}, others)


@case
def mask_is_a_constant():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("upper", torch.ones(5, 5, dtype=torch.bool).triu(1))
            self.out = nn.Linear(10, 2)

        def forward(self, x):
            return self.out((x @ x.transpose(1, 2))[:, self.upper])

    return Case(Net().eval(), (randn(2, 5, 3),), None, [(randn(2, 5, 3),)])


@case
def threshold_then_suppress():
    class Net(nn.Module):
        def forward(self, boxes, scores):
            keep = (scores > 0.4).nonzero()[:, 0]
            boxes, scores = boxes[keep], scores[keep]
            sides = torch.minimum(boxes[:, None, 2:], boxes[:, 2:]) - torch.maximum(boxes[:, None, :2], boxes[:, :2])
            shared, area = sides.clamp(min=0).prod(-1), (boxes[:, 2:] - boxes[:, :2]).prod(-1)
            beaten = (shared / (area[:, None] + area - shared) > 0.3) & (scores[:, None] < scores)
            best = beaten.sum(1) == 0
            return boxes[best], scores[best]

    def detections(scale):
        corner = torch.rand(12, 2) * 4
        return torch.cat([corner, corner + 2 + torch.rand(12, 2)], 1), torch.rand(12) * scale

    return Case(Net().eval(), detections(1.0), None, [detections(3.0), detections(0.3)])


@case
def repeat_by_durations():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.out = nn.Linear(4, 3)

        def forward(self, x, durations):
            return self.out(x.repeat_interleave(durations, dim=0))

    others = [(randn(5, 4), torch.tensor(d)) for d in ([4, 4, 1, 6, 2], [0, 1, 0, 0, 0])]
    return Case(Net().eval(), (randn(5, 4), torch.tensor([2, 1, 0, 3, 1])), None, others)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.weights = nn.Linear(6, 4), nn.Parameter(randn(4, 6, 6) / 2)

    def route(self, x):
        share, chosen = self.gate(x).softmax(-1).topk(2)
        return share / share.sum(-1, keepdim=True), chosen


@case
def experts_by_token_lists():
    class Net(Experts):
        def forward(self, x):
            share, chosen = self.route(x)
            y = torch.zeros_like(x)
            for expert in range(4):
                token, slot = torch.where(chosen == expert)
                y.index_add_(0, token, F.silu(x[token] @ self.weights[expert]) * share[token, slot, None])
            return y

    return Case(Net().eval(), (randn(7, 6),), None, [(randn(7, 6),), (randn(1, 6).repeat(7, 1),)])


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.register_buffer("keys", torch.zeros(1, 2, 12, 4), persistent=False)
        self.register_buffer("values", torch.zeros(1, 2, 12, 4), persistent=False)

    def split(self, x):
        return self.qkv(x).view(1, -1, 3, 2, 4).permute(2, 0, 3, 1, 4)


@case
def cache_written_at_positions():
    class Net(Cached):
        def forward(self, x, at):
            q, k, v = self.split(x)
            self.keys.index_copy_(2, at, k)
            self.values.index_copy_(2, at, v)
            return F.scaled_dot_product_attention(q, self.keys, self.values, torch.arange(12) <= at[:, None])

    steps = [(randn(1, end - start, 8), torch.arange(start, end)) for start, end in ((0, 4), (4, 5), (5, 6), (6, 12))]
    return Case(Net().eval(), steps[0], {"x:1": (1, 8), "at:0": (1, 8)}, steps[1:])


@case
def cache_narrowed_by_item():
    class Net(Cached):
        def forward(self, x, at):
            q, k, v = self.split(x)
            start = at.item()
            torch._check(start >= 0)
            torch._check(start < 12)
            self.keys.narrow(2, start, 1).copy_(k)
            self.values.narrow(2, start, 1).copy_(v)
            return F.scaled_dot_product_attention(q, self.keys, self.values, (torch.arange(12) <= at)[None])

    steps = [(randn(1, 1, 8), torch.tensor([at])) for at in (0, 1, 2, 11)]
    return Case(Net().eval(), steps[0], None, steps[1:])


class Past(nn.Module):
    def __init__(self):
        super().__init__()
        self.qk = nn.Linear(8, 16)

    def forward(self, x, past):
        q, k = self.qk(x)[:, None].chunk(2, -1)
        k = torch.cat([past, k], 2)
        allowed = torch.ones(x.shape[1], k.shape[2], dtype=torch.bool).tril(past.shape[2])
        return F.scaled_dot_product_attention(q, k, k, allowed), k


def past_step(new, old):
    return randn(1, new, 8), randn(1, 1, old, 8)


@case
def past_starts_empty():
    return Case(Past().eval(), past_step(3, 4), {"x:1": (1, 8), "past:2": (0, 30)}, [past_step(5, 0), past_step(1, 5)])


class Streaming(nn.Module):
    def __init__(self, registered):
        super().__init__()
        self.conv = nn.Conv1d(3, 2, 4)
        if registered:
            self.register_buffer("tail", randn(1, 3, 3))
        else:
            self.tail = randn(1, 3, 3)

    def forward(self, x):
        joined = torch.cat([self.tail, x], 2)
        self.tail = joined[:, :, -3:]
        return self.conv(joined)


@case
def state_in_plain_attribute():
    return Case(Streaming(False).eval(), (randn(1, 3, 5),), None, [(randn(1, 3, 5),) for _ in range(2)])


@case
def stft_log_mel():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("window", torch.hann_window(40))
            self.register_buffer("bands", torch.rand(6, 21))

        def forward(self, x):
            power = torch.stft(x, 40, 16, window=self.window, return_complex=True).abs() ** 2
            return (self.bands @ power).clamp(min=1e-6).log10()

    return Case(Net().eval(), (randn(1, 200),), {"x:1": (64, 600)}, [(randn(1, n),) for n in (64, 333)])


@case
def rotary_by_complex():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            angles = torch.outer(torch.arange(16.0), 0.3 ** torch.arange(4.0))
            self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))
            self.q = nn.Linear(8, 8)

        def forward(self, x):
            pairs = torch.view_as_complex(self.q(x).unflatten(-1, (4, 2)))
            return torch.view_as_real(pairs * self.turns[: x.shape[1]]).flatten(-2)

    return Case(Net().eval(), (randn(1, 6, 8),), {"x:1": (2, 15)}, [(randn(1, n, 8),) for n in (2, 15)])


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)


@case
def encoder_with_padding_mask():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(encoder_layer(), 2)

        def forward(self, x, padded):
            return self.encoder(x, src_key_padding_mask=padded)

    others = [(randn(2, 6, 8), padding_mask(lengths, 6)) for lengths in ([6, 6], [2, 4])]
    return Case(Net().eval(), (randn(2, 6, 8), padding_mask([6, 3], 6)), None, others)


class Stubbed(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = torch.ao.quantization.QuantStub(), torch.ao.quantization.DeQuantStub()
        self.conv, self.relu, self.out = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Linear(36, 5)

    def forward(self, x):
        return self.leave(self.out(self.relu(self.conv(self.enter(x))).flatten(1)))


def after_qat(version):
    quantization = torch.ao.quantization
    model = Stubbed()
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    model = quantization.prepare_qat(model)
    with torch.no_grad():
        model(randn(16, 3, 5, 5))
    model.apply(quantization.disable_observer)
    return model.eval()


@case
def qat_fused_observers():
    return Case(after_qat(1), (randn(2, 3, 5, 5),), None, [(randn(2, 3, 5, 5) * 4,)])


@case
def pt2e_quantize_dequantize():
    import torch.ao.quantization.fx._decomposed  # Registers the operators that convert_pt2e emits.

    ops = torch.ops.quantized_decomposed

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randint(-127, 128, (5, 6), dtype=torch.int8))
            self.register_buffer("steps", torch.rand(5) / 100 + 0.002)
            self.register_buffer("zeros", torch.zeros(5, dtype=torch.int64))

        def through(self, x, step, zero):
            stored = ops.quantize_per_tensor(x, step, zero, -128, 127, torch.int8)
            return ops.dequantize_per_tensor(stored, step, zero, -128, 127, torch.int8)

        def forward(self, x):
            weight = ops.dequantize_per_channel(self.weight, self.steps, self.zeros, 0, -127, 127, torch.int8)
            return self.through(F.linear(self.through(x, 0.021, -4), weight).relu(), 0.013, -128)

    return Case(Net().eval(), (randn(3, 6),), None, [(randn(3, 6) * 4,)])


@case
def converted_static_int8():
    return Case(torch.ao.quantization.convert(after_qat(0)), (randn(2, 3, 5, 5),), None, [(randn(2, 3, 5, 5),)])


@case
def python_scalars_change():
    class Net(nn.Module):
        def forward(self, x, temperature, offset):
            return ((x + offset) / temperature).softmax(-1) + offset

    return Case(
        Net().eval(), (randn(2, 5), 0.7, 2), None, [(randn(2, 5), 0.7, 2), (randn(2, 5), 1.9, 2), (randn(2, 5), 0.7, 5)]
    )
