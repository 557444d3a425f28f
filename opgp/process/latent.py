"""The law of a process at new points, given factored observations."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from .._utils.arrays import same_width
from .._utils.memory import require_memory
from ..data.layout import fold
from ..data.limits import require_distinct
from ..kernels import OperatorKernel
from ..kernels.chains import markov_terms
from ..kernels.symbolic import evaluated
from ..linalg.factorization import Extent, grouped, is_joint
from ..linalg.markov import MarkovTerm
from ..linalg.matrices import (
    NotPositiveDefinite,
    diagonal,
    identity,
    mm,
    on_outputs,
    on_rows,
    sandwich,
    semidefinite_root,
    slices,
    white_noise,
)
from ..linalg.terms import (
    DenseTerm,
    Noise,
    SeparableTerm,
    TensorTerm,
    Terms,
    flatten,
    tensors_of,
    total,
)
from ..solvers.base import Conditioning
from ..solvers.problem import COMPLEX_MISMATCH
from .prediction import Prediction

_CHUNK = 2**23  # numbers held at once while new points are worked through
_KEPT = 2**16  # numbers in a covariance with the data that is evaluated only once
_LONG = 1000  # points, beyond which a prior on the line is drawn as a Markov chain

_AT_MANY = (
    "Predict at fewer points of x, or in batches. Use .variance or .point_covariance for error "
    "bars, and process.sample_paths(count, features=1000) for draws."
)


def matching_points(points: Tensor, old: Tensor, kernel: OperatorKernel, name: str = "x") -> Tensor:
    if points.shape[1] != old.shape[1] and not kernel.ragged:
        hint = f" For one point, pass {name}[None]." if points.numel() == old.shape[1] else ""
        raise ValueError(
            f"{name} has {points.shape[1]} columns, but the data have {old.shape[1]}.{hint}"
        )
    if points.dtype != old.dtype:
        require_distinct(old, points.dtype, offsets_only=True)
    return points.to(old)


@dataclass(frozen=True)
class Latent:
    """f at the points x, less its prior mean. `kernels` sum to that of f.

    They are the prior's kernel and then any noise kernels whose noise is predicted too. If `extra`
    is set, they have that many outputs ahead of the observed ones, and only those are predicted.
    If `view` is set, (q, d), the q values view · f are predicted in place of f.
    """

    kernels: list[OperatorKernel]
    x: Tensor
    given: Conditioning | None
    extra: int | None = None
    view: Tensor | None = None

    def _whole(self, x1: Tensor, x2: Tensor) -> Terms:
        return tuple(term for kernel in self.kernels for term in self._evaluate(kernel, x1, x2))

    def _evaluate(self, kernel: OperatorKernel, x1: Tensor, x2: Tensor) -> Terms:
        if x1.ndim == 2 and self.given is not None:
            return self.given.terms(kernel, x1, x2)
        long = x1.ndim == 2 and len(x1) > _LONG
        terms = kernel.lower(x1, x2)
        return (markov_terms(terms) if long else None) or evaluated(terms)

    def _terms(self, x1: Tensor, x2: Tensor, *, observed: bool = False) -> Terms:
        terms = self._whole(x1, x2)
        if self.extra is None and self.view is None:
            return terms
        new, old = self.view, None
        if self.extra is not None:
            new, old = identity(terms[0].shape[1], x1).tensor_split([self.extra])
            new = new if self.view is None else mm(self.view, new)
        return tuple(term.congruence(new, old if observed else new) for term in terms)

    def _cross(self, x: Tensor) -> Terms:
        assert self.given is not None
        tracked = torch.is_grad_enabled() and (x.requires_grad or self.given.weights.requires_grad)
        return self._probe if self._is_small and not tracked else self._evaluate_cross(x)

    def _evaluate_cross(self, x: Tensor) -> Terms:
        assert self.given is not None
        terms, folded = self._terms(x, self.given.x, observed=True), self.given.folded
        return tuple(fold(term, None, folded) for term in terms)

    @cached_property
    def _is_small(self) -> bool:
        """Whether the covariance with the data is worked on in one piece, and kept."""
        if self.given is None or self.extra is not None:
            return False
        return 0 < len(self.x) * len(self.given.x) * self.given.problem.data.d**2 <= _KEPT

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def _probe(self) -> Terms:
        """The terms at one new point, to size the work by; or at all, if the work is small."""
        point = self.x[:1] if len(self.x) else self.x.new_zeros(1, self.x.shape[1])
        if self.given is None:
            return self._terms(point, point)
        return self._evaluate_cross(self.x if self._is_small else point)

    @property
    def d(self) -> int:
        return self._probe[0].shape[1]

    @property
    def is_complex(self) -> bool:
        return any(tensor.is_complex() for tensor in tensors_of(self._probe))

    def _chunks(self, extra: int = 0, group: int = 1) -> Iterator[slice]:
        if self._is_small:
            return slices(len(self.x), len(self.x))
        sizes = [
            term.kernel.numel() if isinstance(term, SeparableTerm) else term.tensors[0].numel()
            for term in self._probe
        ]
        return slices(
            len(self.x), group * max(_CHUNK // (2 * sum(sizes) + self.d + extra) // group, 1)
        )

    def regress(self, weights: Tensor) -> Tensor:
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
        return self.regress(self.given.weights)

    def _prior(self, x: Tensor, extent: Extent) -> Tensor:
        if is_joint(extent):
            x = grouped(x, extent)
            return total(term.dense() for term in self._terms(x, x))
        x = x[:, None]  # a batch of single points
        if extent == "variance":
            return total(term.diagonal()[:, 0].real for term in self._terms(x, x))
        return total(term.dense()[:, 0, :, 0] for term in self._terms(x, x))

    def _covariance(self, x: Tensor, extent: Extent) -> Tensor:
        prior = self._prior(x, extent)
        if self.given is None:
            return prior
        before = _variances(prior.detach(), extent)
        remaining = prior - self.given.explain(self._cross(x), extent, before)
        after = _variances(remaining.detach(), extent)
        if (after < -(torch.finfo(x.dtype).eps ** 0.2) * before.abs().amax(0)).any():
            raise NotPositiveDefinite(
                f"A variance at x is {after.min():.3g}: the kernel is not positive semidefinite on "
                "the observed and the new points together."
            )
        # The subtraction cannot show a variance this small, or zero.
        short = (16 * torch.finfo(x.dtype).eps * before - after).clamp_min(0)
        if is_joint(extent):
            return remaining + grouped(short, extent).flatten(-2).diag_embed().view(remaining.shape)
        return remaining + (short if extent == "variance" else short.diag_embed())

    def covariance(self, extent: Extent) -> Tensor:
        m, d = len(self.x), self.d
        shapes: dict[Extent, tuple[int, ...]] = {
            "variance": (m, d),
            "point": (m, d, d),
            "joint": (m, d, m, d),
        }
        shape = shapes.get(extent) or (m // int(extent), int(extent), d, int(extent), d)
        if not m:
            return self.x.new_zeros(shape)
        work = 0 if self.given is None else self.given.explain_cost(self._probe)
        if is_joint(extent) and any(isinstance(term, MarkovTerm) for term in self._probe):
            work = 4 * d * math.prod(self._probe[0].shape[2:])  # it solves for every new value
        size = 4 * torch.Size(shape).numel() + (3 * m * work if extent == "joint" else 0)
        require_memory(
            size * max(tensor.element_size() for tensor in tensors_of(self._probe)),
            self.x.device,
            f"A covariance of shape {shape}",
            _AT_MANY,
        )
        if extent == "joint":
            return self._covariance(self.x, extent)
        group = extent if isinstance(extent, int) else 1
        chunks = self._chunks(work + (0 if extent == "variance" else 2 * group * d**2), group)
        return torch.cat([self._covariance(self.x[rows], extent) for rows in chunks])

    def draw(self, noise: Noise, group: int | None = None) -> Tensor:
        """(m, d, count), of mean zero, and independent between groups of points of that size."""
        m, d = len(self.x), self.d
        if not m:
            return noise(0, d)
        if group is not None:
            return self._draw_by_root(noise, group)
        if self.given is None:
            return total(term.draw(noise) for term in self._terms(self.x, self.x))
        dense = any(isinstance(term, DenseTerm) for term in self._probe)
        separable = any(isinstance(term, SeparableTerm | TensorTerm) for term in self._probe)
        cheap = not dense and (not separable or m * d > m + len(self.given.x))
        if cheap and self.given.has_prior_draws:
            return self._draw_by_update(noise)
        return self._draw_by_root(noise, "joint")

    def _draw_by_root(self, noise: Noise, extent: Extent) -> Tensor:
        variances = grouped(self._prior(self.x, "variance"), extent)  # they set the rounding error
        root = semidefinite_root(flatten(self.covariance(extent)), variances.flatten(-2))
        return (
            mm(root, noise(*root.shape[:-1]))
            .flatten(end_dim=-2)
            .unflatten(0, (len(self.x), self.d))
        )

    def _draw_by_update(self, noise: Noise) -> Tensor:
        """Matheron's rule: draw f and its observations from the prior, then regress them out."""
        assert self.given is not None
        both, m = torch.cat(same_width([self.x, self.given.x])), len(self.x)
        draws = total(term.draw(noise) for term in self._whole(both, both))
        weights = self.given.simulate(draws[m:, self.extra :], noise, len(self.kernels) - 1)
        new = draws[:m, : self.extra]
        return (new if self.view is None else on_outputs(self.view, new)) - self.regress(weights)


def _variances(covariance: Tensor, extent: Extent) -> Tensor:
    if is_joint(extent):
        return DenseTerm(covariance).diagonal().real.flatten(end_dim=-2)
    return (diagonal(covariance) if extent == "point" else covariance).real


@dataclass(frozen=True)
class Readout:
    """The values A f(x) + noise, for matrices A (m, q, d) and noise blocks (1 or m, q, q)."""

    latent: Latent
    matrices: Tensor | None
    noise: Tensor | None
    batch: tuple[int, ...] | None = None  # (..., m), if the points came in batches

    def _read(self, values: Tensor) -> Tensor:
        return values if self.matrices is None else mm(self.matrices, values)

    def _covariance(self, extent: Extent) -> Tensor:
        if self.matrices is None:
            values = self.latent.covariance(extent)
        elif is_joint(extent):
            term, matrices = (
                DenseTerm(self.latent.covariance(extent)),
                grouped(self.matrices, extent),
            )
            values = term.congruence(matrices, matrices).dense()
        elif extent == "point":
            values = sandwich(self.matrices, self.latent.covariance("point"))
        else:
            values = (self._read(self.latent.covariance("point")) * self.matrices.conj()).sum(-1)
        if self.noise is None:
            return values
        if not is_joint(extent):
            return values + (self.noise if extent == "point" else diagonal(self.noise))
        values = values.to(torch.promote_types(values.dtype, self.noise.dtype), copy=True)
        blocks = grouped(self.noise.expand(len(self.latent.x), -1, -1), extent)
        values.diagonal(dim1=-4, dim2=-2).add_(blocks.movedim(-3, -1))
        return values

    def _draw(self, mean: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
        def noise(*shape: int) -> Tensor:
            return white_noise(*shape, count, like=mean, generator=generator)

        try:
            draws = self._read(self.latent.draw(noise, self.batch[-1] if self.batch else None))
        except MemoryError as error:  # whichever matrix it was, another solver would not help
            raise MemoryError(
                f"Joint draws at {len(mean):,} points do not fit in memory. {_AT_MANY}"
            ) from error
        if self.noise is not None:
            draws = draws + on_rows(semidefinite_root(self.noise), noise(*mean.shape))
        return draws.movedim(-1, 0)

    def predict(self, prior_mean: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Prediction:
        mean = self._read(prior_mean[..., None] + self.latent.mean())[..., 0]
        if not dtype.is_complex and any(
            part is not None and part.is_complex() for part in (mean, self.noise)
        ):
            raise ValueError(COMPLEX_MISMATCH)
        mean = mean.to(dtype)
        return Prediction(
            mean, self._covariance, partial(self._draw, mean), shape=shape, batch=self.batch
        )
