"""Dilations K(s, t) = V(s)* V(t), and what they realize.

Everything here is built on a finite sample of points, in double precision, from a snapshot of the
kernel. It carries no gradient to the kernel's parameters.
"""

from .factor import Dilation, HypothesisError, dilate
from .order import RadonNikodym, equivalence, intertwiner, is_below, is_equivalent, radon_nikodym
from .realization import Realization, realize
from .rkhs import Element, InducedKernel, kaczmarz
from .sampled import estimate_kernel, split

__all__ = [
    "Dilation",
    "Element",
    "HypothesisError",
    "InducedKernel",
    "RadonNikodym",
    "Realization",
    "dilate",
    "equivalence",
    "estimate_kernel",
    "intertwiner",
    "is_below",
    "is_equivalent",
    "kaczmarz",
    "radon_nikodym",
    "realize",
    "split",
]
