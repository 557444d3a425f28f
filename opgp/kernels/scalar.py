"""GPyTorch's scalar kernels as formulas."""

import inspect
import math
from functools import cache, partial, reduce
from operator import add, mul
from types import FunctionType

from gpytorch.kernels import (
    AdditiveKernel,
    ConstantKernel,
    GridInterpolationKernel,
    Kernel,
    MaternKernel,
    ProductKernel,
    RBFKernel,
    ScaleKernel,
)
from linear_operator import to_dense
from torch import Tensor

from .._utils.modules import clear_caches
from ..linalg.stationary import distances, squared_distances
from .finite import FiniteKernel
from .radial.bags import is_packed
from .symbolic import Constant, Opaque, Scalar, Stationary

__all__ = ["active", "distances", "is_plain", "lower_scalar", "scalar_gram", "squared_distances"]


def active(kernel: Kernel, *inputs: Tensor) -> list[Tensor]:
    """The columns that `kernel` looks at. The same tensor twice stays the same tensor."""
    if kernel.active_dims is None:
        return list(inputs)
    chosen = {id(x): x.index_select(-1, kernel.active_dims.to(x.device)) for x in inputs}
    return [chosen[id(x)] for x in inputs]


def is_plain(kernel: Kernel, *kinds: type[Kernel]) -> bool:
    """Whether it is one of `kinds`, or a subclass that computes what that does."""
    return "forward" not in vars(kernel) and _only_adds(type(kernel), kinds)  # type: ignore[arg-type]


@cache
def _only_adds(own: type, kinds: tuple[type, ...]) -> bool:
    """Whether it derives from one of them, and replaces none of its methods but the constructor."""
    base = next((kind for kind in kinds if issubclass(own, kind)), None)
    return base is not None and all(
        getattr(own, name) is method
        for name, method in inspect.getmembers(base)
        if isinstance(method, FunctionType | property)
        and name not in ("__init__", "__repr__", "extra_repr")
    )


def lower_scalar(kernel: Kernel, x1: Tensor, x2: Tensor, *, selected: bool = False) -> Scalar:
    """The formula of a scalar GPyTorch kernel between points (..., n, p) and (..., m, p).

    `selected` says that the points are already cut to the kernel's `active_dims`.
    """
    left, right = (x1, x2) if selected else active(kernel, x1, x2)
    if is_plain(kernel, AdditiveKernel, ProductKernel):
        parts = (lower_scalar(part, left, right) for part in kernel.kernels)
        return reduce(add if isinstance(kernel, AdditiveKernel) else mul, parts)
    if is_plain(kernel, ScaleKernel):  # it has taken over its child's active_dims
        base = lower_scalar(kernel.base_kernel, left, right, selected=True)
        return base * Constant(
            left, right, kernel.outputscale.to(left), source=kernel.raw_outputscale
        )
    if is_plain(kernel, ConstantKernel):
        return Constant(left, right, kernel.constant.to(left)[..., 0], source=kernel.raw_constant)
    if hasattr(kernel, "encode"):
        return Opaque(
            left, right, partial(dense_values, kernel, selected=True), type(kernel).__name__
        )
    if is_packed(x1):
        raise TypeError("x holds measures, so every scalar kernel must be one on measures: Radial.")
    if isinstance(kernel, FiniteKernel) and kernel.has_formula:
        return kernel.formula(left, right)
    if is_plain(kernel, GridInterpolationKernel) and kernel.grid_is_dynamic:
        # Its grid follows the points of each call, so no two calls would see the same kernel.
        return lower_scalar(kernel.base_kernel, left, right, selected=True)
    if not is_plain(kernel, MaternKernel, RBFKernel):
        return Opaque(
            x1, x2, partial(dense_values, kernel, selected=selected), type(kernel).__name__
        )
    if kernel.ard_num_dims not in (None, left.shape[-1]):
        raise ValueError(
            f"x has {left.shape[-1]} columns, but the kernel has "
            f"ard_num_dims={kernel.ard_num_dims}."
        )
    nu = kernel.nu if isinstance(kernel, MaternKernel) else math.inf
    root = 1.0 if nu == math.inf else math.sqrt(2 * nu)
    return Stationary(
        left, right, nu, root / kernel.lengthscale.to(left), source=kernel.raw_lengthscale
    )


def dense_values(kernel: Kernel, x1: Tensor, x2: Tensor, *, selected: bool) -> Tensor:
    """What the kernel's own code gives, at today's parameters."""
    clear_caches(kernel)
    return to_dense(kernel.forward(x1, x2) if selected else kernel(x1, x2))


def scalar_gram(kernel: Kernel, x1: Tensor, x2: Tensor) -> Tensor:
    """k(x1, x2) as a tensor (..., n, m), at the precision of the inputs."""
    return lower_scalar(kernel, x1, x2).matrix
