"""Checks for optional dependencies, and names the extra to install when one is missing."""

from importlib.util import find_spec

from ..errors import InputError

_MODULES = {
    "hf": ("transformers",),
    "media": ("transformers", "PIL", "av"),
    "text": ("tokenizers",),
    "grammar": ("llguidance",),
    "pictures": ("PIL",),
    "speech": ("av",),
    "corpus": ("pyarrow",),
    "ray": ("ray", "pyarrow", "pandas"),
    "serve": (
        "starlette",
        "uvicorn",
        "uvloop",
        "httptools",
        "pydantic",
        "python_multipart",
        "prometheus_client",
        "jsonschema",
    ),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "executorch": ("executorch",),
    "coreml": ("coremltools",),
    "cross": ("ziglang",),
    "bench": ("openvino", "onnx", "onnxscript"),
}
"""The top-level modules by which each extra of pyproject.toml is known to be installed."""


def installed(extra: str) -> bool:
    """Return whether an extra is installed, without importing it."""
    return all(find_spec(module) is not None for module in _MODULES[extra])


def install_command(extra: str) -> str:
    """Return the command that installs an extra, worded to follow "run" in a message."""
    wheel, is_in_wheel, _ = __name__.partition("._opcarve.")  # A wheel of a build has a copy of this module.
    if is_in_wheel:
        return f"pip install '{wheel}[{extra}]'"
    return f"pip install '.[{extra}]' in opcarve's source folder"


def require(extra: str, purpose: str) -> None:
    """Refuse to go on without an extra. `purpose` is the subject of the message, such as "reading audio"."""
    if not installed(extra):
        package = __name__.partition(".")[0]
        raise InputError(f"{purpose} needs the extra {package}[{extra}]; run {install_command(extra)}")
