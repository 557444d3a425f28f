"""Matrices of Matérn and RBF kernels, with a closed-form gradient.

GPyTorch's own code keeps a dozen n² arrays for the backward pass, and gets distances from inner
products, which leaves an error of √ε near zero: 1e-8 on the diagonal of a Matérn-1/2 matrix.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._utils.modules import first_order
from .matrices import on_points

_WIDE = 12  # columns


def matern_matrix(a: Tensor, b: Tensor, nu: float) -> Tensor:
    """The profile of smoothness ν at the distances |a_i - b_j|. ν = ∞ is the RBF."""
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        return _Stationary.apply(a, b, nu)
    return profile(a, b, nu, sloped=False)[0]


def distances(a: Tensor, b: Tensor) -> Tensor:
    """Euclidean distances, of which small ones are accurate too. No gradient."""
    if a.ndim == b.ndim == 2 and a.shape[1] >= _WIDE and a.dtype == torch.float64:
        # Inner products are far faster, and lose digits only for the few pairs that lie close.
        sizes = a.square().sum(1, keepdim=True) + b.square().sum(1)
        squares = sizes.addmm(a, b.T, alpha=-2)
        rows, columns = (squares <= sizes.mul_(1e-3)).nonzero().T
        if len(rows) * a.shape[1] <= 2 * squares.numel() + a.numel():
            squares[rows, columns] = (a[rows] - b[columns]).square_().sum(1)
            return squares.sqrt_()
    if not a.is_cuda:
        return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
    return distances_by_column(a, b)  # CUDA's cdist starts a thread block for each pair


def distances_by_column(a: Tensor, b: Tensor) -> Tensor:
    squares = (a[..., :, None, 0] - b[..., None, :, 0]).square_()
    for column in range(1, a.shape[-1]):
        difference = a[..., :, None, column] - b[..., None, :, column]
        squares.addcmul_(difference, difference)
    return squares.sqrt_()


def _pull(weights: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """Σ_j weights_ij (other_j - own_i)."""
    sums = weights @ torch.nn.functional.pad(other, (0, 1), value=1.0)
    return (sums[..., :-1] - sums[..., -1:] * own).sum_to_size(own.shape)


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """`distances` squared, with a gradient."""
    return _SquaredDistances.apply(a, b)


class _SquaredDistances(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return distances(a, b).square_()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        centre = ctx.saved_tensors[1].detach().flatten(end_dim=-2)[:1].sum(0)
        a, b = (side - centre for side in ctx.saved_tensors)
        return -2 * _pull(upstream, a, b), -2 * _pull(upstream.mT, b, a)


def profile(a: Tensor, b: Tensor, nu: float, sloped: bool = True) -> tuple[Tensor, Tensor]:
    """k(r) at r = |a_i - b_j| and, if `sloped`, -k'(r) / r over `steepness`. No gradient."""
    # Past this distance k is far below rounding; subnormal values would slow later products.
    far = -2.5 * math.log(torch.finfo(a.dtype).eps)
    r = distances(a, b).clamp_max_(math.sqrt(2 * far) if nu == math.inf else far)
    if nu == math.inf:
        slope = value = r.square_().mul_(-0.5).exp_()
    else:
        slope = value = r.neg().exp_()
    if nu == 0.5 and sloped:
        # Points this close count as equal: 1/r would magnify the rounding in `_pull`.
        slope = torch.div(value, torch.threshold_(r, 1e-9, math.inf), out=r)
    elif nu == 1.5:
        value = torch.addcmul(slope, slope, r, out=r)
    elif nu == 2.5:
        linear = slope * r
        value = torch.addcmul(slope.add_(linear), linear, r, value=1 / 3, out=r)
    return value, slope


def steepness(nu: float) -> float:
    return 1 / 3 if nu == 2.5 else 1.0


def weighted_squares(weights: Tensor, a: Tensor) -> Tensor:
    """Σ_ij weights_ij (a_i - a_j)² for each column of a. The weights are symmetric, and change."""
    return -2 * (a * _pull(weights.fill_diagonal_(0), a, a)).sum(0)


def times_squares(weights: Tensor, a: Tensor, values: Tensor) -> Tensor:
    """Σ_j weights_ij (a_i - a_j)² values_j, as (n, d, p) for values (n, d) and a (n, p)."""
    a, p = a[:, None], a.shape[1]
    once = a * values[..., None]
    sums = on_points(weights, torch.cat([values[..., None], once, once * a], -1))
    plain, once, twice = sums.split([1, p, p], -1)
    return twice.addcmul((a * plain).sub_(once, alpha=2), a)


class _Stationary(torch.autograd.Function):
    """k(r) at r = |a_i - b_j|. With w = -k'(r)/r, the gradient in a_i is Σ_j w_ij (b_j - a_i)."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, nu: float) -> Tensor:
        ctx.factor, ctx.square = steepness(nu), a is b
        value, slope = profile(a, b, nu, any(ctx.needs_input_grad))
        ctx.save_for_backward(a, b, slope)
        return value

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        a, b, slope = ctx.saved_tensors
        weights = upstream * slope
        if ctx.square:  # the diagonal cancels below, but would leave its rounding error
            weights.diagonal(dim1=-2, dim2=-1).zero_()
        return ctx.factor * _pull(weights, a, b), ctx.factor * _pull(weights.mT, b, a), None
