"""The law of a process at new points, given factored observations."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from .evidence import COMPLEX_MISMATCH, Evidence
from .kernels import OperatorKernel
from .layout import fold
from .prediction import Prediction
from .solvers.factorization import Extent
from .solvers.inverse import Inverse
from .solvers.linalg import (
    diagonal,
    mm,
    on_rows,
    sandwich,
    semidefinite_root,
    slices,
    white_noise,
)
from .solvers.memory import require_memory
from .solvers.terms import DenseTerm, Noise, SeparableTerm, Terms, flatten, tensors_of, total

_CHUNK = 2**23  # numbers held at once while new points are worked through


@dataclass(frozen=True)
class Conditioning:
    """Observations with their factorization and the weights A* C⁻¹ (y - mean)."""

    evidence: Evidence
    inverse: Inverse
    weights: Tensor


@dataclass(frozen=True)
class Latent:
    """f at the points x, less its prior mean. `kernels` sum to that of f.

    They are the prior's kernel and then any noise kernels whose noise is predicted too.
    """

    kernels: list[OperatorKernel]
    x: Tensor
    given: Conditioning | None

    def _terms(self, x1: Tensor, x2: Tensor) -> Terms:
        return tuple(term for kernel in self.kernels for term in kernel.terms(x1, x2))

    def _cross(self, x: Tensor) -> Terms:
        assert self.given is not None
        evidence = self.given.evidence
        folded = evidence.data.layout.folded(evidence.matrices)
        return tuple(fold(term, None, folded) for term in self._terms(x, evidence.x))

    @cached_property
    def _probe(self) -> Terms:
        """The terms at one new point, to size the work by."""
        point = self.x[:1] if len(self.x) else self.x.new_zeros(1, self.x.shape[1])
        with torch.no_grad():
            return self._terms(point, point) if self.given is None else self._cross(point)

    @property
    def d(self) -> int:
        return self._probe[0].shape[1]

    def _chunks(self, extra: int = 0) -> Iterator[slice]:
        sizes = [
            term.kernel.numel() if isinstance(term, SeparableTerm) else term.tensors[0].numel()
            for term in self._probe
        ]
        return slices(len(self.x), _CHUNK // (2 * sum(sizes) + self.d + extra))

    def _regress(self, weights: Tensor) -> Tensor:
        """cross · weights, (m, d, k)."""
        return torch.cat(
            [
                total(term.matmul(weights) for term in self._cross(self.x[rows]))
                for rows in self._chunks()
            ]
        )

    def mean(self) -> Tensor:
        """(m, d, 1)."""
        if self.given is None or not len(self.x):
            return self.x.new_zeros(len(self.x), self.d, 1)
        return self._regress(self.given.weights)

    def _prior(self, x: Tensor, extent: Extent) -> Tensor:
        if extent == "joint":
            return total(term.dense() for term in self._terms(x, x))
        x = x[:, None]  # a batch of single points
        if extent == "variance":
            return total(term.diagonal()[:, 0].real for term in self._terms(x, x))
        return total(term.dense()[:, 0, :, 0] for term in self._terms(x, x))

    def _covariance(self, x: Tensor, extent: Extent) -> Tensor:
        prior = self._prior(x, extent)
        if self.given is None:
            return prior
        return prior - self.given.inverse.explain(self._cross(x), extent)

    def covariance(self, extent: Extent) -> Tensor:
        m, d = len(self.x), self.d
        shape = {"variance": (m, d), "point": (m, d, d), "joint": (m, d, m, d)}[extent]
        if not m:
            return self.x.new_zeros(shape)
        work = (
            0 if self.given is None else self.given.inverse.factorization.explain_cost(self._probe)
        )
        size = 4 * torch.Size(shape).numel() + (3 * m * work if extent == "joint" else 0)
        require_memory(
            size * max(tensor.element_size() for tensor in tensors_of(self._probe)),
            self.x.device,
            f"A covariance of shape {shape}",
            "Use .variance or .sample, or predict at fewer points of x.",
        )
        if extent == "joint":
            return self._covariance(self.x, extent)
        chunks = self._chunks(work + (2 * d**2 if extent == "point" else 0))
        return torch.cat([self._covariance(self.x[rows], extent) for rows in chunks])

    def draw(self, noise: Noise) -> Tensor:
        """(m, d, count), of mean zero."""
        m, d = len(self.x), self.d
        if not m:
            return noise(0, d)
        if self.given is None:
            return total(term.draw(noise) for term in self._terms(self.x, self.x))
        dense = any(isinstance(term, DenseTerm) for term in self._probe)
        separable = any(isinstance(term, SeparableTerm) for term in self._probe)
        if not dense and (not separable or m * d > m + len(self.given.evidence.x)):
            return self._draw_by_update(noise)
        variances = self._prior(self.x, "variance").flatten()  # they set the rounding error
        root = semidefinite_root(flatten(self.covariance("joint")), variances)
        return mm(root, noise(m * d)).unflatten(0, (m, d))

    def _draw_by_update(self, noise: Noise) -> Tensor:
        """Matheron's rule: draw f and its observations from the prior, then regress them out."""
        assert self.given is not None
        evidence, inverse, m = self.given.evidence, self.given.inverse, len(self.x)
        both, system = torch.cat([self.x, evidence.x]), inverse.system
        draws = total(term.draw(noise) for term in self._terms(both, both))
        seen = draws[m:]
        for kernel, weights in evidence.noise_kernels[len(self.kernels) - 1 :]:
            extra = total(term.draw(noise) for term in kernel.terms(evidence.x, evidence.x))
            seen = seen + (extra if weights is None else extra * weights[:, None, None])
        if (folded := evidence.data.layout.folded(evidence.matrices)) is not None:
            seen = on_rows(folded, seen)
        errors = on_rows(semidefinite_root(system.noise), noise(*system.shape))
        solution = inverse.solve(system.observe(seen) + system.mask(errors))
        return draws[:m] - self._regress(system.spread(solution))


@dataclass(frozen=True)
class Readout:
    """The values A f(x) + noise, for matrices A (m, q, d) and noise blocks (1 or m, q, q)."""

    latent: Latent
    matrices: Tensor | None
    noise: Tensor | None

    def _read(self, values: Tensor) -> Tensor:
        return values if self.matrices is None else mm(self.matrices, values)

    def _covariance(self, extent: Extent) -> Tensor:
        if self.matrices is None:
            values = self.latent.covariance(extent)
        elif extent == "joint":
            term = DenseTerm(self.latent.covariance(extent))
            values = term.congruence(self.matrices, self.matrices).dense()
        elif extent == "point":
            values = sandwich(self.matrices, self.latent.covariance("point"))
        else:
            values = (self._read(self.latent.covariance("point")) * self.matrices.conj()).sum(-1)
        if self.noise is None:
            return values
        if extent != "joint":
            return values + (self.noise if extent == "point" else diagonal(self.noise))
        values = values.to(torch.promote_types(values.dtype, self.noise.dtype), copy=True)
        values.diagonal(dim1=0, dim2=2).add_(self.noise.movedim(0, -1))
        return values

    def _draw(self, mean: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
        def noise(*shape: int) -> Tensor:
            return white_noise(*shape, count, like=mean, generator=generator)

        draws = self._read(self.latent.draw(noise))
        if self.noise is not None:
            draws = draws + on_rows(semidefinite_root(self.noise), noise(*mean.shape))
        return draws.movedim(-1, 0)

    def predict(self, prior_mean: Tensor, dtype: torch.dtype, *, vector: bool) -> Prediction:
        mean = self._read(prior_mean[..., None] + self.latent.mean())[..., 0]
        if not dtype.is_complex and any(
            part is not None and part.is_complex() for part in (mean, self.noise)
        ):
            raise ValueError(COMPLEX_MISMATCH)
        mean = mean.to(dtype)
        return Prediction(mean, self._covariance, partial(self._draw, mean), vector=vector)
