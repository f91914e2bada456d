"""A wheel copies opcarve's modules unchanged under another name, which works only while their imports are relative."""

import ast
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import opcarve
from opcarve.common.task_registry import TASKS
from opcarve.shipping.wheel import runtime_modules

SOURCE = Path(opcarve.__file__).parents[1]
TASK_DEPENDENCIES = {"tokenizers", "jinja2", "regex", "PIL", "av"}
USED_ONLY_IF_INSTALLED = {"transformers", "llguidance"}


def imports_in(node):
    """Yield the import statements that can run, those inside functions included."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child)


def files_imported_by(statement, importer):
    """Return the source files that a relative import names."""
    package = ".".join(importer.parent.relative_to(SOURCE).parts)
    module = SOURCE.joinpath(*resolve_name("." * statement.level + (statement.module or ""), package).split("."))
    if not module.is_dir():
        return {module.with_suffix(".py")}
    submodules = [module / f"{alias.name}{suffix}" for alias in statement.names for suffix in (".py", "/__init__.py")]
    return set(filter(Path.exists, submodules))


@pytest.mark.parametrize("task", [None, *TASKS], ids=lambda task: task.name if task else "no task")
def test_a_wheels_modules_import_only_one_another_and_its_dependencies(task):
    shipped = set(runtime_modules(task))
    allowed = {*sys.stdlib_module_names, "numpy", *TASK_DEPENDENCIES, *USED_ONLY_IF_INSTALLED}
    for module in shipped:
        for statement in imports_in(ast.parse(module.read_bytes())):
            location = f"{module}:{statement.lineno}"
            if isinstance(statement, ast.Import):
                assert {alias.name.partition(".")[0] for alias in statement.names} <= allowed, location
            elif statement.level == 0:
                assert statement.module.partition(".")[0] in allowed, location
            else:
                assert files_imported_by(statement, module) <= shipped, location
