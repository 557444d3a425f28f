"""A single separable term, with K reduced to a band once for all outputs.

Block Householder reflections give K = Q M Q* with M block tridiagonal. That is the first stage of
an eigendecomposition, and the only one that runs at the speed of matrix products. Each
μ_j M + ν_j I then has a block bidiagonal Cholesky factor, which costs O(n b²) for blocks of b.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .decoupled import Decoupled, column_products
from .factorization import Extent
from .matrices import (
    by_parts,
    cholesky,
    diagonal,
    factor_logdet,
    half_solve,
    identity,
    on_outputs,
    slices,
)
from .terms import total


def band_width(n: int) -> int:
    return 32 if n < 1400 else 64 if n < 6000 else 128


class Reflection(NamedTuple):
    """I - V T V*, acting on the rows from `start` on."""

    start: int
    vectors: Tensor  # V
    weights: Tensor  # T

    @property
    def adjoint(self) -> "Reflection":
        return self._replace(weights=self.weights.mH)

    def apply_(self, rows: Tensor) -> None:
        """rows ← H rows."""
        rows.addmm_(self.vectors, self.weights @ (self.vectors.mH @ rows), alpha=-1)

    def conjugate_(self, matrix: Tensor) -> None:
        """matrix ← H matrix H*, for a Hermitian matrix."""
        scaled = self.vectors @ self.weights.mH
        product = matrix @ scaled
        product.addmm_(self.vectors, scaled.mH @ product, alpha=-0.5)
        left, right = torch.cat([self.vectors, product], 1), torch.cat([product, self.vectors], 1)
        matrix.addmm_(left, right.mH, alpha=-1)


class KernelBand(Decoupled):
    """A step costs 4.7 n³ + d n² b operations: for a few to a few dozen outputs, the cheapest."""

    def _factor(self) -> Tensor:
        n = len(self.kernels[0])
        self.blocks = list(slices(n, band_width(n)))
        self._reduce(self.kernels[0].clone(memory_format=torch.contiguous_format))
        signal, noise = self.basis.signal[0, :, None, None], self.basis.noise[:, None]
        self.factors: list[Tensor] = []  # diagonal blocks of the d Cholesky factors
        self.links: list[Tensor] = []  # the adjoints of the blocks below them
        for i, block in enumerate(self.diagonals):
            pivot = signal * block
            diagonal(pivot).add_(noise)
            if i:
                self.links.append(half_solve(self.factors[-1], signal * self.below[i - 1].mH))
                pivot.baddbmm_(self.links[-1].mH, self.links[-1], alpha=-1)
            self.factors.append(cholesky(pivot))
        return total(map(factor_logdet, self.factors))

    def _reduce(self, matrix: Tensor) -> None:
        self.reflections, self.below = [], []
        for block in self.blocks[:-1]:
            rest = slice(block.stop, None)
            packed, scales = torch.geqrf(matrix[rest, block])
            rank = len(scales)
            self.below.append(packed[:rank].triu())
            vectors = packed[:, :rank].tril(-1)
            diagonal(vectors).fill_(1)
            weights = torch.linalg.solve_triangular(
                scales[:, None] * (vectors.mH @ vectors),
                torch.diag(scales),
                upper=True,
                unitriangular=True,
            )
            self.reflections.append(Reflection(block.stop, vectors, weights))
            self.reflections[-1].adjoint.conjugate_(matrix[rest, rest])
        self.diagonals = [matrix[block, block].clone() for block in self.blocks]

    def _rotate(self, columns: Tensor, *, back: bool = False) -> Tensor:
        """Q* columns, or Q columns if `back`."""
        columns = columns.clone(memory_format=torch.contiguous_format)
        for step in reversed(self.reflections) if back else (r.adjoint for r in self.reflections):
            step.apply_(columns[step.start :])
        return columns

    def _forward(self, rhs: Tensor) -> Iterator[Tensor]:
        """The blocks of L_j⁻¹ rhs, for rhs of shape (n, k) or (d, n, k)."""
        part = half_solve(self.factors[0], rhs[..., self.blocks[0], :])
        yield part
        for block, factor, link in zip(self.blocks[1:], self.factors[1:], self.links, strict=True):
            part = half_solve(factor, torch.baddbmm(rhs[..., block, :], link.mH, part, alpha=-1))
            yield part

    def _halved(self, columns: Tensor) -> list[Tensor]:
        """The blocks of the forward solve, for vectors (n, d, k)."""
        rotated = self._rotate(columns.flatten(1)).view(columns.shape)
        return list(self._forward(rotated.transpose(0, 1)))

    def gram(self, vectors: Tensor) -> Tensor:
        half = by_parts(
            lambda columns: torch.cat(self._halved(columns), 1).flatten(0, 1),
            on_outputs(self.basis.matrix, vectors),
            real=not self.kernels[0].is_complex(),
        )
        return half.mH @ half

    def _solve(self, rhs: Tensor) -> Tensor:
        def solve(columns: Tensor) -> Tensor:
            parts = self._halved(columns)
            for i in reversed(range(len(parts))):
                if i < len(self.links):
                    parts[i] = torch.baddbmm(parts[i], self.links[i], parts[i + 1], alpha=-1)
                parts[i] = half_solve(self.factors[i], parts[i], adjoint=True)
            solution = torch.cat(parts, 1).transpose(0, 1).flatten(1)
            return self._rotate(solution, back=True).view(columns.shape)

        return by_parts(solve, rhs, real=not self.kernels[0].is_complex())

    def _contractions(self) -> tuple[list[Tensor], Tensor, Tensor]:
        signal, n = self.basis.signal[0], len(self.kernels[0])
        weighted = self.kernels[0].new_empty(n, n)
        traces, signal_traces = torch.zeros_like(signal), torch.zeros_like(signal)
        # Block row i of each inverse, from its diagonal on, follows from block row i + 1.
        row = weighted.new_empty(0)
        for i, block in reversed(list(enumerate(self.blocks))):
            size = block.stop - block.start
            root = half_solve(self.factors[i], identity(size, weighted)).mH
            corner = root @ root.mH
            if i < len(self.links):
                gain = -root @ self.links[i]
                beside = gain @ row
                nearest = beside[..., : gain.shape[-1]]
                corner.baddbmm_(nearest, gain.mH)
                signal_traces += 2 * (nearest * self.below[i].T).sum((1, 2)).real
            row = torch.cat([corner, beside], -1) if i < len(self.links) else corner
            traces += diagonal(corner).real.sum(-1)
            signal_traces += (corner * self.diagonals[i].T).sum((1, 2)).real
            weighted[block, block.start :] = torch.tensordot(signal.to(row.dtype), row, 1)
        self._rotate_upper_(weighted)
        return [weighted], signal_traces[None], traces

    def _rotate_upper_(self, matrix: Tensor) -> None:
        """Q matrix Q* in place, for a Hermitian matrix given by its upper block triangle."""
        for block, step in zip(self.blocks[-2::-1], reversed(self.reflections), strict=True):
            done, rest = slice(block.stop), slice(block.stop, None)
            step.conjugate_(matrix[rest, rest])
            strip = matrix[done, rest]
            strip.addmm_((strip @ step.vectors) @ step.weights.mH, step.vectors.mH, alpha=-1)
            matrix[rest, block] = matrix[block, rest].mH

    def _inverse_diagonals(self) -> Tensor:
        return self._quadratics(identity(len(self.kernels[0]), self.kernels[0]), "variance")

    def _quadratics(self, cross: Tensor, extent: Extent) -> Tensor:
        parts = self._forward(self._rotate(cross.mH))
        return total(column_products(part, extent) for part in parts).movedim(0, -1)

    def explain_cost(self, cross: tuple) -> int:
        return super().explain_cost(cross) + self.factors[0][..., 0].numel()
