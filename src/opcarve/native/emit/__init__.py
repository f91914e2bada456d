"""The loop IR as C11: expressions, then kernels, then the files of a build."""
