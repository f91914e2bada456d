"""A task is its own folders and one entry in the registry.

The folder `toy` is laid over a copy of the package, and the real commands run from that copy.
"""

import ast
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import transformers

import opcarve
from opcarve.common.task_registry import TASKS
from tasks import saved_models

PACKAGE = Path(opcarve.__file__).parent
REGISTRY = "common/task_registry.py"
REGISTRATION = """
    Task(
        name="weigh",
        class_name="Scales",
        methods=("weigh",),
        flags=(TEXT, Flag("tare", "Take this off each weight.", "WEIGHT", float)),
    ),"""
TEXT = "so and so"

BUILD_AND_BENCH = """
import sys
from contextlib import redirect_stdout, suppress
from opcarve.cli.app import main

# One process does both, since importing torch and transformers takes longer than either.
for command in ("build model --task auto --cpu x86-64-v2 -o out", "bench out --task weigh --rounds 1 --threads 1"):
    sys.argv = ["opcarve", *command.split(), "--json"]
    with open(f"{sys.argv[1]}.json", "w") as report, redirect_stdout(report), suppress(SystemExit):
        main()
"""
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, transformers=None); "


def python(folder, program, *arguments):
    """Run a program in the folder, with the copy of opcarve that is there."""
    environment = os.environ | {"PYTHONPATH": str(folder / "src")}
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def command_without_torch(folder, *arguments):
    return python(folder, WITHOUT_TORCH + "from opcarve.cli.app import main; main()", *arguments)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    package = shutil.copytree(PACKAGE, folder / "src/opcarve")
    shutil.copytree(Path(__file__).with_name("toy"), package, dirs_exist_ok=True)
    registry = package / REGISTRY
    registry.write_text(registry.read_text().replace("\nTASKS = (", "\nTASKS = (" + REGISTRATION))
    saved_models.write_json(saved_models.bert(folder / "model") / "weigh.json", {"unit": "stone"})
    python(folder, BUILD_AND_BENCH)
    return folder


@pytest.fixture(scope="module")
def weight(folder):
    """The weight of TEXT, by transformers."""
    tokens = transformers.AutoTokenizer.from_pretrained(folder / "model")(TEXT)["input_ids"]
    table = transformers.AutoModel.from_pretrained(folder / "model").get_input_embeddings().weight
    return pytest.approx(torch.linalg.norm(table[tokens].sum(0)).item())


def test_auto_chooses_it_and_the_build_is_verified(folder):
    verification = json.loads((folder / "build.json").read_text())["verification"]["task"]
    assert (verification["task"], verification["samples"], verification["equal"]) == ("weigh", 6, 6)


def test_the_command_line_offers_it_and_runs_it_with_its_own_flag(folder, weight):
    assert "weigh," in command_without_torch(folder, "build", "--help")
    answer = json.loads(command_without_torch(folder, "run", "out", "--text", TEXT, "--tare", "1"))
    assert (answer["weight"] + 1, answer["unit"]) == (weight, "stone")


def test_it_runs_over_a_corpus(folder, weight):
    (folder / "texts.txt").write_text(TEXT)
    command_without_torch(folder, "run", "out", "--input", "texts.txt", "--output", "weights.jsonl", "--tare", "1")
    row = json.loads((folder / "weights.jsonl").read_text())
    assert (row["text"], row["answer"]["weight"] + 1, row["error"]) == (TEXT, weight, None)


def test_its_wheel_runs_alone_and_holds_no_other_task(folder, weight):
    report = json.loads(command_without_torch(folder, "package", "out", "--format", "wheel", "-o", "dist", "--json"))
    assert any(requirement.startswith("tokenizers") for requirement in report["requires"])
    with zipfile.ZipFile(folder / report["path"]) as wheel:
        wheel.extractall(folder / "site")
    program = WITHOUT_TORCH + "sys.modules['opcarve'] = None; import model; print(model.load().weigh(sys.argv[1]))"
    assert float(python(folder / "site", program, TEXT)) == weight
    modules = {path.stem for path in (folder / "site/model/_opcarve/runtime/tasks").iterdir()}
    assert "weigh" in modules and modules.isdisjoint(task.name for task in TASKS)


def test_bench_times_it_beside_its_peer(folder):
    report = json.loads((folder / "bench.json").read_text())
    assert (report["ok"], report["reference"], report["unit"], report["amount"]) == (True, "numpy", "texts", 6)
    assert all(runtime["per_second"] > 0 for runtime in report["runtimes"].values())
    assert report["runtimes"]["opcarve"]["difference"] < 1e-4


def names_in(path):
    """Return the strings in a module, and the parts of the module paths that it imports from a package of tasks."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Constant):
            names.add(node.value)
        elif isinstance(node, ast.ImportFrom) and (node.level or ".tasks" in node.module):
            names.update((node.module or "").split("."), (alias.name for alias in node.names))
    return names


def test_no_module_outside_a_tasks_folders_names_it():
    strangers = []
    for path in PACKAGE.rglob("*.py"):
        relative = path.relative_to(PACKAGE).as_posix()
        names = set() if relative == REGISTRY else names_in(path)
        for task in TASKS:
            own = f"tasks/{task.name}/", f"runtime/tasks/{task.name}", f"serving/tasks/{task.name}"
            if task.name in names and not relative.startswith(own):
                strangers.append(f"{relative} names {task.name}")
    assert strangers == []
