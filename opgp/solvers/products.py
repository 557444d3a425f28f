"""The Gram matrix times vectors, in memory linear in the number of points."""

from collections.abc import Iterator
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from .._utils.memory import tile_size
from ..kernels.symbolic import Stationary, stationary_parts
from ..linalg.matrices import by_parts, on_outputs, slices
from ..linalg.terms import DenseTerm, total
from .deferred import deferred
from .lazy import LazySystem
from .workers import Workers

FUSED_COLUMNS = 32
"""Of x, at most: the fused product unrolls its loop over them."""

_FUSED = "fused product"


@cache
def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why Triton cannot run the fused product there, found by trying its widest tile once."""
    if torch.version.hip:
        return "the fused product is not written for ROCm"
    try:
        from ..linalg.fused import WIDEST, fused_product

        values = torch.ones(1, WIDEST, dtype=dtype, device=device)
        fused_product(values[:, :1], values[:, :1], values, 2.5)
    except torch.OutOfMemoryError:  # this may pass, so it is not remembered
        raise
    except Exception as error:  # an import, a compiler and a driver each fail in their own way
        return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
    return None


class Gram:
    """G, of the kernel and the noise kernels at the data's points. Vectors are (n, d, k)."""

    def __init__(self, lazy: LazySystem, workers: Workers) -> None:
        self.lazy, self.workers, self.x = lazy, workers, lazy.problem.x

    def _tiles(self) -> Iterator[tuple[slice, slice]]:
        """Those of this process. It has a mirror image for each that lies off the diagonal."""
        (n, d), terms = self.lazy.system.grid, self.lazy.system.terms
        dense = any(isinstance(term, DenseTerm) for term in terms)
        side = max(int(tile_size(self.x.device) ** 0.5) // (d if dense else 1), 1)
        own = self.workers.share(n)
        for start in own[::side]:
            rows = slice(start, min(start + side, own.stop))
            for columns in slices(n, side):
                # Within a process's own square, a tile below the diagonal serves twice.
                before = slice(columns.start, min(columns.stop, own.start))
                after = slice(max(columns.start, own.stop), columns.stop)
                yield from ((rows, part) for part in (before, after) if part.start < part.stop)
            for other in range(own.start, start + 1, side):
                yield rows, slice(other, min(other + side, own.stop))

    def _is_mirrored(self, rows: slice, columns: slice) -> bool:
        return rows != columns and columns.start in self.workers.share(len(self.x))

    @torch.no_grad()
    def tiled(self, vectors: Tensor) -> Tensor:
        """This process's rows of G · vectors, for any kernel."""
        own, x = self.workers.share(len(self.x)), self.x
        dtype = torch.promote_types(vectors.dtype, self.lazy.system.dtype)
        result = vectors.new_zeros(vectors.shape, dtype=dtype)
        for rows, columns in self._tiles():
            for term in self.lazy.problem.terms(x[rows], x[columns], rows, columns):
                result[rows] += term.matmul(vectors[columns])
                if self._is_mirrored(rows, columns):
                    result[columns] += term.adjoint().matmul(vectors[rows])
        return result[own.start : own.stop]

    @cached_property
    @torch.no_grad()
    def stationary(self) -> list[tuple[Stationary, Tensor]] | None:
        """The profiles and couplings, if the fused product can take them all."""
        problem, few = self.lazy.problem, self.x[:2]
        if problem.noise_kernels:
            return None
        parts = stationary_parts(problem.kernel.lower(few, few))
        if parts is None or any(part.left.shape[1] > FUSED_COLUMNS for part, _ in parts):
            return None
        return stationary_parts(problem.kernel.lower(self.x, self.x))

    @torch.no_grad()
    def fused(self, vectors: Tensor) -> Tensor:
        """The same as `tiled`, by Triton."""
        from ..linalg.fused import fused_product

        own, parts = self.workers.share(len(self.x)), []
        for profile, coupling in self.stationary or ():
            scaled, mixed = profile.scaled()[0], on_outputs(coupling, vectors)
            product = partial(fused_product, scaled[own.start : own.stop], scaled, nu=profile.nu)
            columns = by_parts(product, mixed.flatten(1), real=True)
            parts.append(columns.unflatten(1, mixed.shape[1:]))
        return total(parts)

    @cached_property
    def method(self) -> str:
        """How `matmul` multiplies, in words for the report."""
        if not (self.x.is_cuda and self.stationary):
            return "tiled product"
        obstacle = _obstacle(self.x.device, self.x.dtype)
        return f"tiled product, as Triton cannot run here ({obstacle})" if obstacle else _FUSED

    def matmul(self, vectors: Tensor) -> Tensor:
        """G · vectors, with no gradient."""
        own = self.fused(vectors) if self.method == _FUSED else self.tiled(vectors)
        return self.workers.gather(own, len(self.x))

    def tangent(self, vectors: Tensor) -> Tensor:
        """Zero, with the gradient of G · vectors in the points and the kernels' parameters."""

        def share(rows: slice, columns: slice, pull: Tensor, x: Tensor, right: Tensor) -> Tensor:
            near, far = pull[rows], right[columns]
            if self._is_mirrored(rows, columns):
                near, far = torch.cat([near, right[rows]], -1), torch.cat([far, pull[columns]], -1)
            left = x[rows]
            other = left if rows == columns else x[columns]
            terms = self.lazy.problem.terms(left, other, rows, columns)
            return total((near.conj() * term.matmul(far)).real.sum() for term in terms)

        def pieces(pull: Tensor, x: Tensor, right: Tensor) -> Iterator[Tensor]:
            return (share(*tile, pull, x, right) for tile in self._tiles())

        dtype = torch.promote_types(vectors.dtype, self.lazy.system.dtype)
        zero, inputs = vectors.new_zeros(vectors.shape, dtype=dtype), (self.x, vectors.detach())
        return deferred([zero], [(pieces, inputs)], self.lazy.leaves, self.workers.add)[0]
