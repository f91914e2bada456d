"""This package is the only user of torch's private API, with a module for every subject.

A use has a canary in tests/common/torch_private, which fails when a release of torch changes what it relies on.
"""
