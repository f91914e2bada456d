"""The C examples, built as their READMEs say."""

import runpy
import subprocess
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import opcarve
from docs.pages import blocks, opcarve_arguments

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_two_models_link_into_one_program(tmp_path, cli, monkeypatch):
    (tmp_path / "examples").mkdir()
    subprocess.run(["cp", "-r", EXAMPLES / "two_models", tmp_path / "examples"], check=True)
    monkeypatch.chdir(tmp_path)
    (block,) = blocks(EXAMPLES / "two_models/README.md")
    for command in block.commands:
        arguments = opcarve_arguments(command)
        done = cli(*arguments) if arguments else subprocess.run(["sh", "-c", command], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    models = runpy.run_path(EXAMPLES / "two_models/models.py")
    expected = models["scorer"]()[0](models["encoder"]()[0](torch.tensor([[5, 17, 42]])))[0]
    torch.testing.assert_close(torch.tensor([float(line) for line in done.stdout.splitlines()[-3:]]), expected)

    program = "out/two_models/two_models"
    swapped = subprocess.run(
        [program, *["out/scorer/scorer.weights"] * 2, "1"], cwd=tmp_path, capture_output=True, text=True
    )
    assert swapped.returncode == 2 and "from another build" in swapped.stderr


def test_generation_equals_transformers(tmp_path):
    """A small model of SmolLM2's architecture. `make generate` does the same with the real one."""
    example = runpy.run_path(EXAMPLES / "generate/decoder.py")
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 6, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=5000, num_hidden_layers=2, initializer_range=0.2, **sizes)).eval()
    dynamic = ["tokens:0=1..64", "positions:0=1..64", "visible:0=1..1024"]
    result = opcarve.build(
        example["Decoder"](model), example["examples"](), out=tmp_path, name="decoder", dynamic=dynamic
    )
    assert result.arena_bytes < 1024 * 2 * 8 * 4 + 100_000  # Less than a copy of one cache, beside the scratch.
    source = EXAMPLES / "generate/generate.c"
    subprocess.run(
        ["cc", "-Wall", "-Werror", "-I.", source, "libdecoder.a", "-lm", "-pthread"], cwd=tmp_path, check=True
    )

    prompt = torch.randint(3, 5000, (1, 70))
    output = subprocess.check_output(["./a.out", "decoder.weights", "32", *map(str, prompt[0].tolist())], cwd=tmp_path)
    expected = model.generate(prompt, max_new_tokens=32, do_sample=False, eos_token_id=None)[0, 70:]
    assert list(map(int, output.split())) == expected.tolist()
