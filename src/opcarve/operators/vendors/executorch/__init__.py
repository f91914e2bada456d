"""ExecuTorch: lowering and running a program, and what it needs of the runtime."""
