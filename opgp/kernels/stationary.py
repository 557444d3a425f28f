"""Recognising sums of separable Matérn and RBF terms, which need no Gram matrix."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from gpytorch.kernels import (
    AdditiveKernel,
    ConstantKernel,
    Kernel,
    LCMKernel,
    MaternKernel,
    MultitaskKernel,
    RBFKernel,
    ScaleKernel,
)
from torch import Tensor

from ..linalg.markov import MARKOV_TERMS
from ..linalg.terms import Terms, multiplied_out
from .algebra import Congruence, InUnits, OperatorKernel, Scaled, Sum
from .mixing import OrthogonalMixing
from .scalar import active, rates
from .separable import Separable
from .stock import Stock, is_scalar


class Stationary(NamedTuple):
    """k(|rates · (s - t)|) coupling, for the Matérn profile k of smoothness ν; ∞ is the RBF."""

    nu: float
    rates: Tensor  # (p,)
    coupling: Tensor


class _Unknown(Exception):
    pass


def stationary_terms(kernel: OperatorKernel, x: Tensor) -> list[Stationary] | None:
    """The terms that sum to `kernel` on points like x, or None if it is not such a sum."""
    point, columns = x.new_zeros(1, x.shape[1]), torch.arange(x.shape[1], device=x.device)
    try:
        bases = [list(_profiles(*base, point)) for base in _bases(kernel, columns, point)]
    except _Unknown:
        return None
    couplings = (multiplied_out(term).tensors[1] for term in kernel.terms(point, point))
    return [
        Stationary(nu, rate, size * coupling)
        for profiles, coupling in zip(bases, couplings, strict=True)
        for nu, rate, size in profiles
    ]


def markov_terms(kernel: OperatorKernel, x1: Tensor, x2: Tensor) -> Terms | None:
    """The Gram matrix as Markov terms, or None unless x is one column and each term a Matérn."""
    parts = stationary_terms(kernel, x1) if x1.shape[1] == 1 else None
    if parts is None or not all(part.nu in MARKOV_TERMS for part in parts):
        return None
    return tuple(MARKOV_TERMS[nu](x1[:, 0], x2[:, 0], rate[0], b) for nu, rate, b in parts)


def _bases(kernel: Kernel, columns: Tensor, point: Tensor) -> Iterator[tuple[Kernel, Tensor]]:
    """The scalar kernel of each of its terms, in their order, with the columns it is given."""
    kind = type(kernel)
    if not isinstance(kernel, OperatorKernel) and is_scalar(kernel, point[:, columns]):
        yield kernel, columns
        return
    if kind is ScaleKernel:  # it has taken over its child's active_dims
        yield from _bases(kernel.base_kernel, columns, point)
        return
    if kind in (Sum, AdditiveKernel):
        parts = kernel.kernels
    elif kind in (Scaled, Congruence, InUnits, Stock):
        parts = [kernel.kernel]
    elif kind is Separable or kind is MultitaskKernel:
        parts = [kernel.base_kernel if kind is Separable else kernel.data_covar_module]
    elif kind is OrthogonalMixing or kind is LCMKernel:
        parts = kernel.latents if kind is OrthogonalMixing else kernel.covar_module_list
    else:
        raise _Unknown
    for part in parts:
        yield from _bases(part, active(kernel, columns)[0], point)


def _profiles(
    kernel: Kernel, columns: Tensor, point: Tensor, selected: bool = False
) -> Iterator[tuple[float, Tensor, Tensor]]:
    """ν, the rates and the variance of each part of a scalar kernel."""
    kind, columns = type(kernel), columns if selected else active(kernel, columns)[0]
    if kind is AdditiveKernel:
        for part in kernel.kernels:
            yield from _profiles(part, columns, point)
    elif kind is ScaleKernel:
        for nu, rate, size in _profiles(kernel.base_kernel, columns, point, selected=True):
            yield nu, rate, size * kernel.outputscale.to(point)
    elif kind is ConstantKernel:
        yield 0.5, torch.zeros_like(point[0]), kernel.constant.to(point).reshape(())
    elif kind in (MaternKernel, RBFKernel) and len(columns.unique()) == len(columns):
        own = rates(kernel, point[:, columns])[0].expand(len(columns))
        nu = getattr(kernel, "nu", math.inf)
        yield nu, torch.zeros_like(point[0]).index_copy(0, columns, own), point.new_ones(())
    else:
        raise _Unknown
