"""Inner products of mean embeddings, in tiles, so that memory does not grow with the atoms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import Kernel, RBFKernel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..._utils.modules import first_order
from ...linalg.matrices import diagonal, half_solve, slices
from ...linalg.terms import total
from ..scalar import scalar_gram
from .bags import Measures

Tile = Callable[[Measures, Measures], Tensor]


def _groups(measures: Measures, atoms: int) -> list[Measures]:
    """Runs of consecutive measures, each with about so many atoms."""
    count, size = measures.weights.shape
    return [measures.take(rows) for rows in slices(count, atoms // size)]


def inner_products(tile: Tile, first: Measures, second: Measures | None) -> Tensor:
    """`tile` on all pairs, block by block. If `second` is `first`, half of the blocks are mirrored.

    If `second` is None, it gives only each measure's product with itself.
    """
    if second is None:
        return torch.cat([tile(a, a).diagonal().movedim(-1, 0) for a in _groups(first, 256)])
    right = _groups(second, 1024)
    blocks: list[list[Tensor]] = []
    for i, a in enumerate(_groups(first, 1024)):
        mirrored = [row[i].transpose(0, 1) for row in blocks] if second is first else []
        blocks.append(mirrored + [tile(a, b) for b in right[len(mirrored) :]])
    return torch.cat([torch.cat(row, 1) for row in blocks])


def _in_pieces(tile: Tile, a: Measures, b: Measures) -> Tensor:
    """`tile`, summed over pieces of samples that are too large for one."""

    def pieces(m: Measures) -> list[Measures]:
        parts = slices(m.weights.shape[1], 2048)
        return [Measures(*(t if t is None else t[:, s] for t in m)) for s in parts]  # type: ignore[arg-type]

    return total(tile(u, v) for u in pieces(a) for v in pieces(b))


def _weigh(values: Tensor, a: Measures, b: Measures) -> Tensor:
    blocks = values.view(*a.weights.shape, *b.weights.shape)
    return ((blocks * b.weights).sum(-1) * a.weights[..., None]).sum(1)


def any_kernel(kernel: Kernel) -> Tile:
    """For a scalar GPyTorch kernel, between samples."""

    def tile(a: Measures, b: Measures) -> Tensor:
        if a.covariances is not None or b.covariances is not None:
            raise ValueError("Gaussians have a closed form only under RBFKernel or Fourier.")
        return _weigh(scalar_gram(kernel, a.points.flatten(0, 1), b.points.flatten(0, 1)), a, b)

    return _recomputed(tile)


def _recomputed(tile: Tile) -> Tile:
    """`tile` in pieces, each of which is evaluated again in the backward pass, and not kept."""
    piece = partial(checkpoint, tile, use_reentrant=False) if torch.is_grad_enabled() else tile
    return partial(_in_pieces, piece)


def _gaussians(a: Measures, b: Measures) -> Tensor:
    """det(I + C)^-½ exp(-½ δᵀ (I + C)⁻¹ δ), where C is the sum of two atoms' covariances."""
    difference = a.points.flatten(0, 1)[:, None] - b.points.flatten(0, 1)
    p = difference.shape[-1]
    spread = torch.eye(p, dtype=difference.dtype, device=difference.device)[None, None]
    spread = spread if a.covariances is None else spread + a.covariances.flatten(0, 1)[:, None]
    spread = spread if b.covariances is None else spread + b.covariances.flatten(0, 1)
    factor = torch.linalg.cholesky(spread)
    exponent = half_solve(factor, difference[..., None]).square().sum((-2, -1)) / 2
    return _weigh((-exponent - diagonal(factor).log().sum(-1)).exp(), a, b)


def unit_gaussian(first: Measures, second: Measures) -> Tile:
    """For k = exp(-‖x - y‖²/2), between samples or Gaussians."""
    if first.covariances is not None or second.covariances is not None:
        return _recomputed(_gaussians)
    kernel = RBFKernel().to(first.points).requires_grad_(False)
    kernel.lengthscale = 1.0
    return any_kernel(kernel)


def _with_moments(a: Measures, b: Measures, moments: bool, scratch: Tensor) -> Tensor:
    """(n, m, 1 + p): Σ w w' k, and Σ w w' k (x - y)² for each column, which is the gradient."""
    (n, size, p), m = a.points.shape, len(b.points)
    x, y = a.points.flatten(0, 1), b.points
    left = torch.cat([x, -x.square().sum(-1, keepdim=True) / 2, torch.ones_like(x[:, :1])], -1)
    right = torch.cat([y, torch.ones_like(y[..., :1]), -y.square().sum(-1, keepdim=True) / 2], -1)
    # Tiles share one buffer: a fresh one for each costs as much in page faults as the arithmetic.
    kernel = torch.matmul(right, left.T, out=scratch.resize_(m, y.shape[1], len(x)))
    kernel.clamp_min_(-90).exp_()
    powers = torch.cat([right[..., p : p + 1], *([y, y.square()] if moments else [])], -1)
    sums = ((powers * b.weights[..., None]).mT @ kernel).mT  # (m, atoms of a, 1 + 2p)
    if moments:
        mass, first, second = sums.split([1, p, p], -1)
        sums = torch.cat([mass, second + x * (mass * x - 2 * first)], -1)
    return (sums.unflatten(1, (n, size)) * a.weights[..., None]).sum(2).transpose(0, 1)


class _Rbf(torch.autograd.Function):
    """The gradient in the lengthscales is found in the same pass as the values."""

    @staticmethod
    def forward(ctx: Any, lengthscale: Tensor, first: Measures, second: Measures | None) -> Tensor:
        moments, scratch = ctx.needs_input_grad[0], first.points.new_empty(0)
        tile = partial(_in_pieces, partial(_with_moments, moments=moments, scratch=scratch))
        sums = inner_products(tile, first, second)
        ctx.jacobian, ctx.shape = sums[..., 1:], lengthscale.shape
        ctx.save_for_backward(lengthscale)
        return sums[..., 0].clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        pull = (upstream[..., None] * ctx.jacobian).flatten(end_dim=-2).sum(0, keepdim=True)
        return pull.sum_to_size(ctx.shape) / ctx.saved_tensors[0], None, None


def rbf_products(lengthscale: Tensor, first: Measures, second: Measures | None) -> Tensor:
    """For samples already divided by `lengthscale`, which alone gets a gradient.

    Distances come from inner products, so the points must be centred and of moderate size.
    `second` None asks for the squared norms of `first`.
    """
    return _Rbf.apply(lengthscale, first, second)
