"""Optional dependencies, named in the error when they are missing."""

from importlib.util import find_spec

from opcarve.errors import InputError

_MODULES = {
    "hf": ("transformers",),
    "media": ("transformers", "PIL", "av"),
    "text": ("tokenizers",),
    "pictures": ("PIL",),
    "speech": ("av",),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "executorch": ("executorch",),
    "coreml": ("coremltools",),
    "cross": ("ziglang",),
    "bench": ("openvino", "onnx", "onnxscript"),
}


def installed(extra: str) -> bool:
    """Whether the extra is there. Nothing is imported."""
    return all(find_spec(module) is not None for module in _MODULES[extra])


def install_command(extra: str) -> str:
    return f"pip install '.[{extra}]' in opcarve's source folder"


def require(extra: str, purpose: str) -> None:
    if not installed(extra):
        raise InputError(f"{purpose} needs the extra opcarve[{extra}]; run {install_command(extra)}")
