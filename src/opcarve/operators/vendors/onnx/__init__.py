"""ONNX: the exporters that write a model, the runtime that runs it, and what it needs of that runtime."""
