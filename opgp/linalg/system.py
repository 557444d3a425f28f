"""The covariance of a set of observations, as plain tensors."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .markov import MarkovTerm
from .matrices import diagonal, mm, on_rows, semidefinite_root, slices, squared_modulus, sum_rows
from .terms import (
    Entries,
    FactoredTerm,
    Noise,
    SeparableTerm,
    Terms,
    common_dtype,
    rebuild,
    tensors_of,
    total,
)


@dataclass(frozen=True)
class System:
    """C = A G A* + N, restricted to the observed entries of n rows of q values.

    Vectors have shape (n, q, k) and are zero wherever nothing was observed.

    Attributes:
        terms: their sum is G, the Gram matrix of u points and d outputs.
        noise: the diagonal blocks of N, (n, q, q), or (1, q, q) if all rows share one.
            Beside a lone `TensorTerm` it may be (1, 1, 1), for a multiple of the identity.
        points: for each row, its point. None if row i is point i.
        directions: for each row, the (q, d) matrix that maps f to its values. None for I.
        observed: (n, q), boolean. None if nothing is missing.
    """

    terms: Terms
    noise: Tensor
    points: Tensor | None = None
    directions: Tensor | None = None
    observed: Tensor | None = None

    @property
    def grid(self) -> tuple[int, int]:
        """(u, d)."""
        return self.terms[0].shape[:2]

    @property
    def shape(self) -> tuple[int, int]:
        """(n, q)."""
        n = self.grid[0] if self.points is None else len(self.points)
        return n, self.grid[1] if self.directions is None else self.directions.shape[1]

    @cached_property
    def size(self) -> int:
        """The number of observed values."""
        return self.shape[0] * self.shape[1] if self.observed is None else int(self.observed.sum())

    @property
    def tensors(self) -> list[Tensor]:
        """What C can be differentiated in. Every gradient is a list in this order."""
        return [*tensors_of(self.terms), self.noise]

    @cached_property
    def dtype(self) -> torch.dtype:
        return common_dtype([*self.tensors, *[t for t in [self.directions] if t is not None]])

    @property
    def separable_terms(self) -> list[SeparableTerm]:
        return [term for term in self.terms if isinstance(term, SeparableTerm)]

    @property
    def is_markov(self) -> bool:
        """Whether its terms are Markov terms, perhaps followed by factored ones."""
        return isinstance(self.terms[0], MarkovTerm)

    @property
    def unfactored(self) -> "System":
        """The same without its factored terms."""
        return replace(self, terms=tuple(t for t in self.terms if not isinstance(t, FactoredTerm)))

    @property
    def is_isotropic(self) -> bool:
        return self.noise.shape[-1] < self.shape[1]

    @property
    def point_of_row(self) -> Tensor:
        if self.points is None:
            return torch.arange(self.shape[0], device=self.noise.device)
        return self.points

    @cached_property
    def levels(self) -> tuple[Tensor, Tensor] | None:
        """Positive w, (n,), and Σ, (1, q, q), if row i has the noise w_i Σ where it is observed.

        Σ is the block of the fullest row. Neither has a gradient.
        """
        noise = self.noise.detach()
        seen = self.mask(noise.new_ones(*self.shape, 1, dtype=torch.bool))
        shared = noise.expand(len(seen), -1, -1)[seen.sum(1).argmax(0)]
        own, unit = ((diagonal(blocks).real * seen[..., 0]).sum(1) for blocks in (noise, shared))
        levels, scale = own / unit, diagonal(shared).real.sqrt()
        rounding = 16 * torch.finfo(noise.dtype).eps * scale.T * scale

        def agree(rows: slice) -> bool:
            blocks = noise.expand(len(seen), -1, -1)[rows] / levels[rows, None, None]
            return bool(((blocks - shared).abs() * (seen[rows] & seen[rows].mT) <= rounding).all())

        pieces = slices(len(seen), 2**18 // shared.numel())  # most noise fails in the first
        return (levels, shared) if (levels > 0).all() and all(map(agree, pieces)) else None

    def detach(self) -> "System":
        directions = None if self.directions is None else self.directions.detach()
        *tensors, noise = (tensor.detach() for tensor in self.tensors)
        terms = rebuild(map(type, self.terms), tensors)
        return System(terms, noise, self.points, directions, self.observed)

    def mask(self, vectors: Tensor) -> Tensor:
        return vectors if self.observed is None else vectors * self.observed[..., None]

    def observe(self, values: Tensor) -> Tensor:
        """A applied to values on the grid, (u, d, k)."""
        values = values if self.points is None else values[self.points]
        return self.mask(values if self.directions is None else mm(self.directions, values))

    def spread(self, vectors: Tensor) -> Tensor:
        """A* applied to vectors; the result is on the grid."""
        values = vectors if self.directions is None else mm(self.directions.mH, vectors)
        return values if self.points is None else sum_rows(values, self.points, self.grid[0])

    def simulate(self, values: Tensor, noise: Noise) -> Tensor:
        """Draws of the observations, given those of the process on the grid."""
        errors = on_rows(semidefinite_root(self.noise), noise(*self.shape))
        return self.observe(values) + self.mask(errors)

    def signal(self, vectors: Tensor) -> Tensor:
        """A G A* applied to vectors."""
        return self.observe(total(term.matmul(self.spread(vectors)) for term in self.terms))

    def matmul(self, vectors: Tensor) -> Tensor:
        return self.signal(vectors) + self.mask(on_rows(self.noise, vectors))

    @cached_property
    def index(self) -> Tensor:
        """The positions of the observed values in the flattened (n, q) array."""
        if self.observed is None:
            return torch.arange(self.size, device=self.noise.device)
        return self.observed.flatten().nonzero()[:, 0]

    @cached_property
    def entries(self) -> Entries:
        """The rows of A."""
        q = self.shape[1]
        if self.directions is None:
            entries = Entries.at(self.index, q, self.noise)
        else:
            entries = Entries(self.index // q, self.directions.flatten(0, 1)[self.index])
        if self.points is None:
            return entries
        return entries._replace(points=self.points[entries.points])

    def columns(self, cross: Terms) -> Tensor:
        """A cross*, (n, q, m·e), for the covariance `cross` of m·e new values with the grid."""
        m, e, _, _ = cross[0].shape
        new = Entries.at(torch.arange(m * e, device=self.noise.device), e, self.noise)
        return self.pad(total(term.adjoint().entries(self.entries, new) for term in cross))

    def pad(self, values: Tensor) -> Tensor:
        """Vectors from their observed values, (size, k)."""
        n, q = self.shape
        if self.observed is not None:
            values = values.new_zeros(n * q, values.shape[-1]).index_copy(0, self.index, values)
        return values.unflatten(0, (n, q))

    def pool(self, blocks: Tensor) -> Tensor:
        """A gradient in each row's noise block as a gradient in `noise`."""
        return blocks.sum(0, keepdim=True) if len(self.noise) == 1 else blocks

    def outer_gradient(self, left: Tensor, right: Tensor) -> list[Tensor]:
        """The gradient of Re <left, C right>."""
        return [*self.signal_gradient(left, right), self.noise_gradient(left, right)]

    def signal_gradient(self, left: Tensor, right: Tensor) -> list[Tensor]:
        """All but the last part of `outer_gradient`."""
        on_grid = self.spread(left), self.spread(right)
        return [part for term in self.terms for part in term.outer_gradient(*on_grid)]

    def noise_gradient(self, left: Tensor, right: Tensor) -> Tensor:
        """The last part of `outer_gradient`."""
        if self.is_isotropic:
            return (left * right.conj()).sum().view(1, 1, 1)
        if len(self.noise) == 1:
            left, right = (side.transpose(0, 1).flatten(1)[None] for side in (left, right))
        return mm(left, right.mH)

    def has_noise(self, share: float) -> bool:
        """Whether all noise is at least that share of the variance, and well above rounding."""
        share = max(share, 8 * torch.finfo(self.noise.dtype).eps)
        return not torch.linalg.cholesky_ex(
            2 * self.noise - self.with_jitter(share).noise
        ).info.any()

    def with_jitter(self, jitter: float) -> "System":
        """Adds noise of `jitter` times each output's mean variance, keeping the structure."""
        variances = total(term.diagonal().real for term in self.terms).mean(0, keepdim=True)
        if self.directions is not None:
            variances = (squared_modulus(self.directions) * variances).sum(-1)
        variances = variances + diagonal(self.noise).real.mean(0)
        # An output that is exactly zero has no scale of its own.
        variances = torch.where(variances == 0, 1, variances)
        variances = variances.mean(-1, keepdim=True) if self.is_isotropic else variances
        return replace(self, noise=self.noise + torch.diag_embed(jitter * variances))
