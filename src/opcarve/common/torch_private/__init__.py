"""The only user of private torch API. Each use has a canary in tests/common/torch_private."""
