"""A Matérn kernel averaged over a group of reflections, in tiles that stay in the cache."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._utils.modules import first_order
from ..linalg.matrices import slices

_TILE = 2**17


def averaged_matern(left: Tensor | None, images: Tensor, nu: float) -> Tensor:
    """The mean over g of k(left_i, images[g]_j), for `images` (..., g, m, p) and ν = 3/2 or 5/2.

    None stands for `images[0]`, which makes the result symmetric and halves the work.
    """
    centre = images.detach().mean((-3, -2), keepdim=True)
    images = (images - centre) * (2 * nu) ** 0.5
    rows = images[..., 0, :, :] if left is None else (left - centre[..., 0, :, :]) * (2 * nu) ** 0.5
    # |a - b|² as one product. Its rounding is harmless, since k is smooth in r² at zero.
    a, b = (side.square().sum(-1, keepdim=True) for side in (rows, images))
    rows = torch.cat([-2 * rows, a, torch.ones_like(a)], -1)
    images = torch.cat([images, torch.ones_like(b), b], -1)
    batch = torch.broadcast_shapes(rows.shape[:-2], images.shape[:-3])
    rows, images = rows.expand(*batch, -1, -1), images.expand(*batch, -1, -1, -1)
    return _Averaged.apply(rows[..., None, :, :], images, nu, left is None)


def _tiles(rows: Tensor, images: Tensor, half: bool) -> Iterator[tuple[slice, slice, Tensor]]:
    """Rows, columns and the distances there. If `half`, columns stop at the end of the rows."""
    for part in slices(rows.shape[-2], max(16, _TILE // max(images[..., 0].numel(), 1))):
        columns = slice(part.stop if half else None)
        squares = rows[..., part, :] @ images[..., columns, :].mT
        yield part, columns, squares.clamp_(0, 8e3).sqrt_()


class _Averaged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, images: Tensor, nu: float, half: bool) -> Tensor:
        ctx.save_for_backward(rows, images)
        ctx.nu, ctx.half = nu, half
        values = rows.new_empty(*rows.shape[:-3], rows.shape[-2], images.shape[-2])
        for part, columns, r in _tiles(rows, images, half):
            polynomial = (r if nu == 1.5 else torch.addcmul(r, r, r, value=1 / 3)) + 1
            values[..., part, columns] = tile = r.neg_().exp_().mul_(polynomial).mean(-3)
            if half:
                values[..., : part.start, part] = tile[..., : part.start].mT
        return values

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, images = ctx.saved_tensors
        to_rows, to_images = rows.new_zeros(rows.shape), images.new_zeros(images.shape)
        for part, columns, r in _tiles(rows, images, ctx.half):
            pull = upstream[..., part, columns].clone()
            if ctx.half:
                pull[..., : part.start] += upstream[..., : part.start, part].mT
            slope = r.neg().exp_().mul_(pull[..., None, :, :])  # dk/dr², up to the factor below
            slope = slope if ctx.nu == 1.5 else slope.addcmul_(slope, r)
            to_rows[..., part, :] = (slope @ images[..., columns, :]).sum(-3, keepdim=True)
            to_images[..., columns, :] += slope.mT @ rows[..., part, :]
        factor = -1 / ((2 if ctx.nu == 1.5 else 6) * images.shape[-3])
        return factor * to_rows, factor * to_images, None, None
