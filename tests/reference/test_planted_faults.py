"""The verifier is itself tested: it must catch each of many faults planted in a build's C.

All of them go into one library, each behind a switch, so that the model is exported and compiled once.
"""

import re
from linecache import getline
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opcarve
from opcarve.native.toolchain.compilers import Toolchain
from opcarve.native.verify.remedies import refusal
from opcarve.native.verify.verifier import Verifier


class Everything(nn.Module):
    """This model has one small output for every kind of kernel."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.table = nn.Linear(19, 21), nn.LayerNorm(19), nn.Embedding(11, 5)
        self.convolution, self.depthwise = nn.Conv2d(3, 5, 3, 2, 1), nn.Conv2d(3, 3, 3, padding=1, groups=3)
        nn.init.normal_(self.norm.weight), nn.init.normal_(self.norm.bias)
        self.register_buffer("total", torch.zeros(19))

    def forward(self, x, image, ids, mask, heads):
        return {
            "linear": self.linear(x).relu(),
            "norm": self.norm(x),
            "softmax": x.softmax(-1),
            "convolution": self.convolution(image),
            "depthwise": self.depthwise(image),
            "pooled": F.max_pool2d(image, 2),
            "attention": F.scaled_dot_product_attention(heads, heads.flip(-1), heads, is_causal=True),
            "rows": self.table(ids),
            "masked": torch.where(mask.bool(), ids, -7),
            "transposed": image[0, 0].T * 3,
            "largest": x.topk(3).indices,
            "state": self.total.add_(x[0]) * 2,
            "cancelled": ((x + 1000) * 1.25).sum(-1) - 1250 * 19,
            "narrow": x.bfloat16() * 1.75,
        }


class Fault(NamedTuple):
    output: str
    """The output that it spoils."""
    where: str
    """A shipped header, or an operator or module that a generated kernel's comment names."""
    right: str
    """A pattern whose first group is the C expression to replace."""
    wrong: str


V = r"v\d+"
FAULTS = {
    "a dropped bias": Fault("linear", "aten::linear", rf"= (({V}) \+ {V});", r"\2"),
    "a bias subtracted": Fault("linear", "aten::linear", rf"= (({V}) \+ ({V}));", r"\2 - \3"),
    "a product off by 1e-3": Fault("linear", "aten::linear", rf"= (({V}) \+ ({V}));", r"\2 * 1.001f + \3"),
    "a dropped relu": Fault("linear", "aten::linear", rf"(oc_larger\({V}, ({V})\))", r"\2"),
    "the last step of a sum dropped": Fault("linear", "aten::linear", r"\.depth = (19)", "18"),
    "the first row for the last": Fault("linear", "aten::linear", r"\[(row) \* 19\]", "row % 6"),
    "a wrong row only at the largest size": Fault("linear", "aten::linear", r"\[(row) \* 19\]", "row % 14"),
    "a wrong row only at the smallest size": Fault(
        "linear", "aten::linear", r"\[(row) \* 19\]", "frame->sizes[0] == 2 ? 0 : row"
    ),
    "an edge tile's column off by one": Fault("linear", "aten::linear", r"tile_row\[(i\d+) -", r"\1 - (\1 >= 16)"),
    "a wrong epsilon": Fault("norm", "layer_norm.h", r"\+ (job->epsilon)", "1e-2f"),
    "an unbiased variance": Fault("norm", "layer_norm.h", r"sqrtf\((oc_row_mean\(.*?true\))", r"\1 * 19 / 18"),
    "a norm without its weight": Fault("norm", "aten::layer_norm", rf"= (({V}) \* {V});", r"\2"),
    "a softmax off by 1e-3": Fault("softmax", "softmax.h", r"(1) / sum", "1.001f"),
    "a softmax that misses its last term": Fault(
        "softmax", "softmax.h", r"oc_row_exp\(oc_tile_row\(tile, row\), (tile->columns)", "tile->columns - 3"
    ),
    "a logarithm for a softmax": Fault("softmax", "aten::softmax", r"\.logarithm = (0)", "1"),
    "a NaN": Fault("softmax", "aten::softmax", rf"oc_store\(.*\], ({V}),", r"\1 * NAN"),
    "padding with a small number": Fault("convolution", "  convolution", rf"{V} = (0\.0+f);", "0.01f"),
    "a line of taps dropped": Fault("convolution", "  convolution", r"taps\[2\]\.count = (3)", "2"),
    "taps a pixel too close": Fault("convolution", "  convolution", r"taps\[2\]\.step = (33)", "30"),
    "one channel's bias for all": Fault("depthwise", "  depthwise", r"= in\d\[(i\d+)\];", "0"),
    "a window shifted by a pixel": Fault("depthwise", "  depthwise", r"across\.before = (1)", "0"),
    "the bottom edge taken for padding": Fault("depthwise", "depthwise.h", r"y < (down\.input)", r"\1 - 1"),
    "a maximum that starts at zero": Fault("pooled", "aten::max_pool2d", r"(-INFINITY)", "0"),
    "half of a window": Fault("pooled", "aten::max_pool2d", r"i\d+ < (2);", "1"),
    "no causal mask": Fault("attention", "aten::scaled_dot", r"\.latest = (0)", "99"),
    "a causal mask off by one": Fault("attention", "attention_job.h", r"job->latest \+ (1)", "2"),
    "a scale off by 1e-3": Fault("attention", "aten::scaled_dot", r"\.scale = ([\d.]+)", r"\1 * 1.001"),
    "one head's queries for both": Fault("attention", "aten::scaled_dot", r"&in\d\[(batch) \* 40", "0"),
    "the last row of a table missed": Fault("rows", "aten::embedding", rf"\[({V}) \* 5", r"oc_min(\1, 9)"),
    "a mask ignored": Fault("masked", "aten::where", rf"= ({V} != 0);", "true"),
    "a swapped index": Fault("transposed", "aten::numpy_T", r"= in\d\[((i\d+) \* 9 \+ (i\d+))\]", r"\3 * 9 + \2"),
    "one element off by 1e-3": Fault("transposed", "aten::numpy_T", rf"({V}) \* 3\.", r"\1 * (i2 + i3 ? 1 : 1.001f)"),
    "the smallest for the largest": Fault("largest", "aten::topk", rf"= (~({V}));", r"\2"),
    "the last candidate overlooked": Fault("largest", "aten::topk", r"\.length = (19)", "18"),
    "keys rounded until they tie": Fault("largest", "aten::topk", rf"oc_sort_key\(({V})\)", r"round(\1 * 8)"),
    "a stale state": Fault("state", "aten::add_", rf"= (({V}) \+ ({V}));", r"\3"),
    "a state that decays by 1e-3": Fault("state", "aten::add_", rf"= (({V}) \+ ({V}));", r"\2 * 0.999f + \3"),
    "a term dropped where eager rounds much": Fault("cancelled", "aten::sum", r"oc_min\(OC_LANES, (19) -", "18"),
    "a factor off by 1e-3 where eager rounds much": Fault("cancelled", "aten::sum", r"(1\.250+f)", "1.25125f"),
    "a constant off by 1e-5 where eager rounds much": Fault("cancelled", "aten::sum", r"(23750\.0*f)", "23750.25f"),
    "a factor off by a tenth in bfloat16": Fault("narrow", "aten::to.dtype", r"(1\.750+f)", "1.925f"),
}

SWITCH = """#include <stdlib.h>
__attribute__((noinline)) static int planted(int number) { return atoi(getenv("PLANTED_FAULT")) == number; }
"""


def find(fault, files):
    """Return the file, and the first match in a part of it that the fault names."""
    file = f"opcarve/{fault.where}" if fault.where.endswith(".h") else "model_kernels.c"
    text = files[file]
    kernels = re.finditer(r"^/\* .*?\n\n", text, re.DOTALL | re.MULTILINE)
    spans = [kernel.span() for kernel in kernels if fault.where in kernel[0]]
    if fault.where.endswith(".h"):
        spans = [(0, len(text))]
    match = next(filter(None, (re.compile(fault.right).search(text, *span) for span in spans)), None)
    assert match, f"{fault} no longer matches the generated C"
    return file, match


def plant(folder):
    files = {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*.[ch]")}
    expressions = {}
    for number, fault in enumerate(FAULTS.values(), 1):
        file, match = find(fault, files)
        span = file, *match.span(1)
        otherwise = expressions.get(span, match[1])
        expressions[span] = f"(planted({number}) ? ({match.expand(fault.wrong)}) : ({otherwise}))"
    for (file, start, end), expression in sorted(expressions.items(), reverse=True):
        files[file] = files[file][:start] + expression + files[file][end:]
    files["model_kernels.c"] = SWITCH + files["model_kernels.c"]
    for file, text in files.items():
        (folder / file).write_text(text)


@pytest.fixture(scope="module")
def verify(tmp_path_factory):
    """Yield a function that verifies the build with one fault switched on, by the verifier that passed it with none."""
    folder = tmp_path_factory.mktemp("planted")
    verifiers = []
    real_compile, real_run = Toolchain.compile, Verifier.run

    def compile_planted(toolchain, sources, *arguments, **options):
        plant(sources)
        real_compile(toolchain, sources, *arguments, **options)

    def run_and_keep(verifier):
        verifiers.append(verifier)
        return real_run(verifier)

    def verify(number):
        patch.setenv("PLANTED_FAULT", str(number))
        return verifiers[0].verify_loaded(network)

    torch.manual_seed(0)
    ids, mask = torch.tensor([[3, 9, 0, 3, 10, 5]]), torch.ones(1, 6, dtype=torch.int64)
    examples = torch.randn(7, 19), torch.randn(1, 3, 9, 9), ids, mask, torch.randn(1, 2, 5, 8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLANTED_FAULT", "0")
        patch.setattr(Toolchain, "compile", compile_planted)
        patch.setattr(Verifier, "run", run_and_keep)
        opcarve.build(Everything().eval(), examples, out=folder, dynamic=["x:0=2..15"])
        with opcarve.load(folder, threads=1) as network:
            yield verify


def test_with_no_fault_it_passes_and_only_by_the_rule_of_float64(verify):
    verification = verify(0)
    assert verification.ok and [rounding.output for rounding in verification.rounding] == ["cancelled"]
    assert not verification.skipped and len(FAULTS) >= 30


def test_every_fault_is_caught_as_a_divergence_of_its_own_output(verify):
    for number, (name, fault) in enumerate(FAULTS.items(), 1):
        verification = verify(number)
        assert (verification.ok, verification.cause) == (False, "divergence"), name
        assert verification.problem.startswith(f"{fault.output} on "), name
        blamed = "".join(getline(site.file, site.line) for site in verification.divergence.sites)
        assert f'"{fault.output}":' in blamed, name
        assert "--rtol" not in str(refusal(verification)), name
