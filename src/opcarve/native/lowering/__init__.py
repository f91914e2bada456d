"""Lowerings turn operators into steps of the IR. Every file here is imported, so there is no list of them to keep.

`registry.py` has the decorators that declare a lowering. Each other file is one family of operators:

| Files                                          | Operators                                                       |
|------------------------------------------------|-----------------------------------------------------------------|
| arithmetic.py, functions.py, special.py        | pointwise: arithmetic and logic, activations, `torch.special`   |
| creation.py, shapes.py                         | new tensors and `item()`; views, slices, `cat` and padding      |
| indexing.py, scattering.py, masks.py           | gathers; scatters; `nonzero`                                    |
| reductions.py, scans.py, normalization.py      | sums, means and extremes; cumulative ones; softmax and norms    |
| ordering.py, counting.py                       | sorting and searching; `unique`, `bincount` and histograms      |
| products.py, experts.py, bags.py, recurrent.py | matrix products and attention; grouped ones; bags; LSTM and GRU |
| paged_cache.py                                 | opcarve's own, which write a paged KV cache and attend to it    |
| convolution.py, transposed.py, pooling.py      | convolution, its transpose, and pooling                         |
| resizing.py, sampling.py, detection.py         | `interpolate`; `grid_sample`; torchvision's operators on boxes  |
| linear_algebra.py, distances.py                | solvers and factorisations; `cdist` and `pdist`                 |
| complex_numbers.py, fourier.py                 | complex arithmetic; FFTs and overlap-add                        |
| distributions.py, quantised.py                 | random operators; those of models that arrive quantised         |
"""

import pkgutil
from importlib import import_module

from opcarve.native.lowering.registry import LOWERINGS, REWRITES, adopt_foreign_operators

__all__ = ["LOWERINGS", "REWRITES"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
adopt_foreign_operators()
