"""Tests reading operator lists, as people save them and with faults."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opcarve.errors import InputError
from opcarve.operators.oplists import ort_config, selective_yaml
from opcarve.operators.oplists.lists import ListEntry, OpList, Stamp
from opcarve.operators.oplists.read import parse_list, read_list
from torches import HAS_EXECUTORCH, executorch_case

FLAT = "aten::relu\naten::add.Tensor\nmine::relu\n"
YAML = "operators:\n  aten::relu:\n    is_root_operator: false\n  aten::add.Tensor: {}\n"
EDGE = "operators:\n  aten::relu.out: {}\net_kernel_metadata:\n  aten::relu.out:\n  - v1/6;0|6;0\n"
CONFIG = 'ai.onnx;13,14;Relu{"inputs": {"0": ["float"]}},Add\ncom.microsoft;1;FusedConv\n'
SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "comments": lambda text: ("# für: uns\n\n" + text.replace("\n", "  # why\n\n")).encode("cp1252"),
    "fenced": lambda text: f"```yaml\n{text}```\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "python spelling": lambda text: re.sub(r"aten::relu(?!\.)", "aten.relu.default", text).encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(
    ("text", "runtime", "count"),
    [(FLAT, "names", 3), (YAML, "pytorch", 2), executorch_case(EDGE, "executorch", 1), (CONFIG, "onnxruntime", 5)],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, text, runtime, count, saving):
    (tmp_path / "list").write_bytes(SAVINGS[saving](text))
    oplist = read_list(tmp_path / "list")
    assert (oplist.runtime, len(oplist.entries)) == (runtime, count)
    assert oplist == parse_list(text, "clean")


@pytest.mark.parametrize(
    "text",
    [
        "aten::relu, aten::add.Tensor, mine::relu",
        '["aten::relu", "aten::add.Tensor",\n "mine::relu"]',
        "---\n- aten::relu\n- aten::add.Tensor\n- mine::relu\n",
        "operator\nrelu\ntorch.ops.aten.add.Tensor\nmine.relu.default\n",
        "aten::relu(Tensor self) -> Tensor\naten::add.Tensor\naten::relu.default\nmine::relu\n",
    ],
)
def test_other_forms_of_a_flat_list(text):
    assert parse_list(text, "list") == parse_list(FLAT, "list")


def test_a_flat_name_is_one_overload_unless_there_is_no_default():
    oplist = parse_list("aten::sum\naten::add\nmine::relu\n", "list")
    assert oplist.find("aten::sum") and oplist.find("aten::add.Tensor")
    assert not oplist.find("aten::sum.dim_IntList") and not oplist.find("aten::relu")


def test_a_name_that_only_ends_like_an_out_variant_is_pytorch_s():
    assert parse_list("operators:\n  aten::dropout: {}\n", "list").runtime == "pytorch"


def test_a_spelling_that_the_build_would_ignore_is_warned_of():
    assert "selects nothing" in parse_list("operators:\n  aten::relu.default: {}\n", "list").warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("aten::abs\n\naten::rleu\n", "list:3: there is no operator aten::rleu; did you mean aten::relu?"),
        ("aten::add.Tensr\n", "list:1: there is no operator aten::add.Tensr; did you mean aten::add.Tensor?"),
        ("rleu.default\n", "did you mean aten::relu?"),
        ("atne::relu\n", "did you mean aten::relu?"),
        (YAML + "  aten::conv2: {}\n", "list:5: there is no operator aten::conv2; did you mean aten::conv2d?"),
        executorch_case(
            EDGE.replace("relu.out: {}", "relu.otu: {}"), "list:2: there is no operator aten::relu.otu; did you mean"
        ),
        executorch_case(EDGE + "  - Float\n", "list:6: 'Float' is not a kernel key"),
        (CONFIG + "ai.onnx;12;Maxpool\n", "list:3: ai.onnx has no operator Maxpool; did you mean MaxPool?"),
        (CONFIG + "ai.onxx;14;Relu\n", "list:3: there is no domain ai.onxx; did you mean ai.onnx?"),
        (CONFIG + "ai.onnx;Relu\n", "list:3: 'ai.onnx;Relu' is not DOMAIN;OPSET;OPERATORS"),
        ('ai.onnx;14;Relu{"inputs": \n', "list:1: the types of Relu are malformed"),
        ('ai.onnx;14;Relu{"inputs": {"0": "float"}}\n', "list:1: the types of Relu are malformed"),
        ("operaters:\n  aten::relu: {}\n", "list:1: unknown key 'operaters'; did you mean operators?"),
        ("operators: [aten::relu]\n", "operators must be a mapping"),
        (YAML.replace("false", "maybe"), "list:2: is_root_operator must be true or false"),
        ("operators: !!python/name:os.getcwd\n", "list:1: not valid YAML"),
        ("debug_info: ['opcarve selection, format 2, for pytorch']\n", "has format 2"),
        ("# nothing\n", "names no operator"),
        pytest.param("operators: " + "[" * 40 + "]" * 40, "past the limit of 32 levels", id="deep"),
        pytest.param("operators: " + "[" * 1_000_000, "nest", id="very deep"),
        pytest.param("aten::relu\n" * 1_000_000, "past the limit of 8 MiB", id="large"),
        (
            "a: &a [x]\n" + "".join(f"{b}: &{b} [{f'*{a},' * 30}]\n" for a, b in zip("abcde", "bcdef", strict=True)),
            "aliases",
        ),
    ],
)
def test_a_fault_is_named_with_its_line(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_list(text, "list")


@given(st.lists(st.text() | st.sampled_from(["yes", "1.0", "a\nai.onnx;14;Abs", "*x", "- #"]), max_size=3))
@settings(max_examples=25)
def test_a_model_name_stays_text(models):
    oplist = OpList("pytorch", {"aten::relu": ListEntry(models=tuple(models))}, Stamp("pytorch"))
    assert parse_list(selective_yaml.write(oplist), "list") == oplist
    oplist = OpList("onnxruntime", {"ai.onnx;14;Relu": ListEntry(models=tuple(models))}, Stamp("onnxruntime", "arm"))
    read_back = parse_list(ort_config.write(oplist), "list")
    assert (list(read_back.entries), read_back.stamp) == (["ai.onnx;14;Relu"], oplist.stamp)


@given(
    st.sampled_from([FLAT, YAML, EDGE, CONFIG] if HAS_EXECUTORCH else [FLAT, YAML, CONFIG]),
    st.integers(0, 90),
    st.integers(0, 4),
    st.text('{}[]:;,-*&!? \n"0a', max_size=3),
)
@settings(max_examples=120)
def test_a_damaged_list_is_read_or_refused_by_name(text, position, cut, inserted):
    try:
        oplist = parse_list(text[:position] + inserted + text[position + cut :], "damaged")
    except InputError as error:
        assert str(error).startswith("damaged")
    else:
        assert oplist.runtime in ("names", "pytorch", "executorch", "onnxruntime")


def test_all_versions_of_an_onnx_operator_get_the_same_types():
    entries = {
        "ai.onnx;13;Relu": ListEntry(types=frozenset({"inputs 0: float"})),
        "ai.onnx;14;Relu": ListEntry(types=frozenset({"inputs 0: int8_t"})),
    }
    oplist = parse_list(ort_config.write(OpList("onnxruntime", entries, Stamp("onnxruntime"))), "list")
    assert oplist.entries["ai.onnx;13;Relu"].types == {"inputs 0: float", "inputs 0: int8_t"}
