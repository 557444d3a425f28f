"""The Matérn function of any order, differentiable in its argument and its order.

M(z) = 2^(1-ν) z^ν K_ν(z) / Γ(ν) = E exp(-z²/4G), for G ~ Gamma(ν). The trapezoid rule in log G
gives it to rounding. That is done at a few hundred z only; log M + z is smooth in log z, and
piecewise polynomials through those values serve all the others, to about 1e-11.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..._utils.modules import first_order

_WIDTH, _DEGREE = 0.125, 5  # of the pieces, in log z
_SMALLEST, _LARGEST = 1e-12, 300.0


def _log_matern(z: Tensor, nu: Tensor) -> Tensor:
    with torch.no_grad():
        top = 45 + z + 3 * nu
        peak = ((nu + torch.hypot(nu, z)) / 2).log()
        low = torch.maximum((z.square() / (4 * top)).log(), peak - 40 / nu - 3)
        step = (top.log() - low) / 255
        w = low[..., None] + step[..., None] * torch.arange(256, device=z.device)
        rest = -w.exp() - (z.square() / 4)[..., None] * (-w).exp()
    return torch.logsumexp(nu * w + rest, -1) + step.log() - nu.lgamma()


def matern(squares: Tensor, nu: Tensor) -> Tensor:
    """M(z) for z² = `squares` ≥ 0. It is 1 at zero, with zero gradient."""
    if not squares.numel():
        return squares * nu
    with torch.no_grad():
        positive = squares.where(squares > 0, squares.max()).clamp(_SMALLEST**2, _LARGEST**2)
        first, last = (
            math.floor(v.nan_to_num(1.0).log().item() / 2 / _WIDTH) for v in positive.aminmax()
        )
        angles = torch.arange(_DEGREE + 1, dtype=torch.float64, device=squares.device) + 0.5
        nodes = (1 + (angles * math.pi / (_DEGREE + 1)).cos()) / 2
        starts = torch.arange(first - 1, last + 2, dtype=torch.float64, device=squares.device)
        z = ((nodes[:, None] + starts) * _WIDTH).exp()
    table = torch.linalg.solve(torch.linalg.vander(nodes), _log_matern(z, nu.double()) + z)
    return _Piecewise.apply(squares, table.to(squares.dtype), first - 1)


class _Piecewise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, squares: Tensor, table: Tensor, first: int) -> Tensor:
        flat = squares.flatten()
        z = flat.clamp(_SMALLEST**2, _LARGEST**2).sqrt_()
        place = z.log().div_(_WIDTH).sub_(first).clamp_(0, table.shape[1] - 1).nan_to_num_()
        piece = place.long()
        place -= piece
        value, slope = table[-1].index_select(0, piece), torch.zeros_like(place)
        for row in table.flip(0)[1:]:  # Horner's rule, for the polynomial and its derivative
            slope = torch.addcmul(value, slope, place, out=slope)
            value = row.index_select(0, piece).addcmul_(value, place)
        value.sub_(z).exp_().masked_fill_(flat == 0, 0)
        slope.div_(_WIDTH).sub_(z).mul_(value).div_(z.square_().mul_(2))
        ctx.save_for_backward(value, slope, place, piece)
        ctx.pieces = table.shape[1]
        return (value + (flat == 0)).view(squares.shape)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        value, slope, place, piece = ctx.saved_tensors
        table = None
        if ctx.needs_input_grad[1]:
            weights, table = upstream.flatten() * value, value.new_zeros(_DEGREE + 1, ctx.pieces)
            for row in table:
                row.scatter_add_(0, piece, weights)
                weights *= place
        return upstream * slope.view(upstream.shape), table, None
