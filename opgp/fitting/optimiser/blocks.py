"""Each kind of parameter: the coordinates in which it is searched, and its weak prior.

The priors matter only when data are few, where they keep lengthscales finite, variances from
collapsing and covariances invertible. They are relative to the starting values, so free of units.
The arrays here are small, and are NumPy's, whose calls cost a fraction of torch's.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._utils.arrays import pack, unpack
from ...kernels import Covariance

Array = Any  # of NumPy, in double precision

_APART = 0.8  # the scale by which the logarithms of one kernel's lengthscales differ
_LEAN = 0.3  # the density of the logarithm of a small noise variance is its power of this
_MIXED = 0.5  # the density of correlations is their determinant to this power
_BLUR = 0.02  # added to its eigenvalues, so that the data can show a correlation to be perfect


def host(tensor: Tensor) -> Array:
    return tensor.numpy(force=True).astype(complex if tensor.is_complex() else float)


class Penalty(NamedTuple):
    """The negative log prior, with its gradient and curvature in the coordinates."""

    value: float
    gradient: Array
    curvature: Array  # its diagonal


def _student(z: Array, scale: float) -> Penalty:
    """Student's t with four degrees of freedom. Its curvature is that of the tangent parabola."""
    width = 4 * scale**2 + z * z
    return Penalty(2.5 * np.log(width / (4 * scale**2)).sum(), 5 * z / width, 5 / width)


class Block(ABC):
    """One raw parameter as a function of coordinates u, which are zero at the last `centre`.

    Attributes:
        value: what the density depends on, at the last `move`.
        reach: for each coordinate, the length of a bold step.
        common: which coordinates, moved alike, change its overall size.
        amplitude: by how much each of those moves the logarithm of a deviation of the signal.
        whole: whether they are so few that the information between all of them is found.
    """

    raw: Tensor
    value: Array
    reach: Array
    common: Array
    whole = True
    amplitude = 0.0
    vague = 0.3
    """Over `reach` squared, the least curvature of its prior, by which candidates are weighed."""

    @property
    def count(self) -> int:
        """The number of coordinates."""
        return self.raw.numel()

    @abstractmethod
    def centre(self) -> None:
        """Takes the module's value as the origin."""

    @abstractmethod
    def move(self, u: Array) -> None:
        """Sets `value`, and leaves the module as it is."""

    @abstractmethod
    def write(self) -> None:
        """Gives `value` to the module."""

    @abstractmethod
    def from_raw(self, gradient: Tensor) -> Array:
        """A gradient in `raw` as one in the coordinates."""

    def penalty(self) -> Penalty | None:
        return None

    def joint_curvature(self, diagonal: Array) -> Array:
        """The prior's curvature in all coordinates if `whole`, or else along the `common` ones."""
        return np.diag(diagonal) if self.whole else diagonal[self.common].sum()

    @abstractmethod
    def information(self, pull: Array, freedom: float) -> Array:
        """A guess at each coordinate's information, where there are too many to measure it.

        Args:
            pull: the gradient of α* C α, for α = C⁻¹ y held fixed.
            freedom: the degrees of freedom that the signal takes up.
        """


class Free(Block):
    """A parameter with no prior, moved in units of `unit`, or else of its own size."""

    vague = 100.0

    def __init__(self, raw: Tensor, unit: Tensor | None = None) -> None:
        self.raw, self._unit = raw, unit
        self.reach, self.common = np.full(raw.numel(), 10.0), np.zeros(raw.numel(), bool)

    def centre(self) -> None:
        self.origin = host(self.raw)
        unit = max(abs(self.origin).mean(), 1) if self._unit is None else host(self._unit)
        self.origin, self.unit = self.origin.ravel(), (np.ones(self.raw.shape) * unit).ravel()

    def move(self, u: Array) -> None:
        self.value = self.origin + self.unit * u

    def write(self) -> None:
        self.raw.data.copy_(torch.from_numpy(self.value).view(self.raw.shape))

    def from_raw(self, gradient: Tensor) -> Array:
        return host(gradient).ravel() * self.unit

    def information(self, pull: Array, freedom: float) -> Array:
        return np.full(len(pull), 1 + freedom)


class Level(Free):
    """A constant mean. Behind a link it has Student's t about its start as its prior, or labels
    that are all alike would drive it off for ever."""

    def __init__(self, raw: Tensor, unit: Tensor, linked: Array) -> None:
        super().__init__(raw, unit)
        self.start, self.linked = host(raw).ravel(), linked

    def penalty(self) -> Penalty:
        value, slope, curvature = _student((self.value - self.start) * self.linked, 2.0)
        return Penalty(value, slope * self.unit, curvature * self.linked * self.unit**2)


class Standard(Free):
    """A parameter of size 1, with Student's t about zero as its prior."""

    vague = 0.0

    def __init__(self, raw: Tensor) -> None:
        super().__init__(raw, raw.new_ones(()))
        self.reach /= 5

    def penalty(self) -> Penalty:
        return _student(self.value, 0.8)

    def information(self, pull: Array, freedom: float) -> Array:
        return np.ones(len(pull))


class Positive(Block):
    """A parameter that GPyTorch keeps above `floor` through softplus, searched by its logarithm.

    Its prior is Student's t, both for the common shift of the logarithms, with the scale `width`,
    and for how they differ.

    Attributes:
        tied: whether its entries keep their ratios, so that it has one coordinate.
    """

    tied = False

    def __init__(
        self, raw: Tensor, floor: Array = 0.0, *, width: float | None, is_variance: bool = False
    ) -> None:
        self.raw, self.floor, self.width = raw, floor, width
        self.amplitude = 0.5 * is_variance
        self.centre()
        self.expected = self.origin if width else None

    @property
    def count(self) -> int:
        return 1 if self.tied else self.raw.numel()

    def centre(self) -> None:
        self.origin = np.log(np.logaddexp(0, host(self.raw).ravel()))
        self.reach, self.common = np.ones(self.count), np.ones(self.count, bool)

    def move(self, u: Array) -> None:
        self.log = self.origin + u
        self.excess = np.exp(self.log)
        self.value = self.floor + self.excess

    def write(self) -> None:
        raw = self.excess + np.log(-np.expm1(-self.excess))
        self.raw.data.copy_(torch.from_numpy(raw).view(self.raw.shape))

    def from_raw(self, gradient: Tensor) -> Array:
        each = host(gradient).ravel() * self.excess / -np.expm1(-self.excess)
        return each.sum(keepdims=True) if self.tied else each

    @property
    def share(self) -> Array:
        """The derivative of the logarithm of its value in its coordinates."""
        return (self.excess / self.value)[: self.count]

    def penalty(self) -> Penalty | None:
        if self.expected is None or self.width is None:
            return None
        shift = self.log - self.expected
        mean = shift.sum(keepdims=True) / len(shift)
        self._overall = overall = _student(mean, self.width)
        if self.count == 1:
            return overall
        value, pull, curvature = _student(shift - mean, _APART)
        pull += (overall.gradient - pull.sum()) / len(shift)
        return Penalty(value + overall.value, pull, curvature)

    def joint_curvature(self, diagonal: Array) -> Array:
        if not self.whole or (count := len(diagonal)) == 1:
            return self._overall.curvature[None]
        shared = (self._overall.curvature + diagonal.sum()) / count**2
        return np.diag(diagonal) + (shared - np.add.outer(diagonal, diagonal) / count)

    def information(self, pull: Array, freedom: float) -> Array:
        return np.full(len(pull), 1e-2 + freedom / len(pull))


class LearnedCovariance(Block):
    """A `Covariance`, whose matrix is `value`.

    Attributes:
        rows: how many values an output has, on average.
        expected: the variances that its prior is centred on, or None for no prior.
        others: the other learned covariances, against which its directions are ordered.
        caution: for each output, the degrees of freedom by which its prior doubts that the others
            explain it.
        stated: for noise, the known noise of the data relative to `expected`, if they have any.
    """

    stated: Array | None = None
    caution: Array = 0.0

    def __init__(self, module: Covariance, is_noise: bool, expected: Array | None) -> None:
        self.module, self.is_noise, self.expected = module, is_noise, expected
        self.raw, self.rows, self.amplitude = module.raw_factor, 1.0, float(not is_noise)
        self.others: list[Covariance] = []
        self.floor: Array = (1e-8 if self.raw.dtype == torch.float64 else 1e-3) * is_noise

    @staticmethod
    def of(module: Covariance, is_noise: bool, expected: Array | None) -> "LearnedCovariance":
        kind = Variances if module.diagonal or module.d == 1 else Correlated
        return kind(module, is_noise, expected)

    def allow_for(self, rounding: Array) -> None:
        """Keeps noise above these variances."""
        if self.is_noise and self.expected is not None:
            self.floor = self.floor + rounding / self.expected

    @property
    def shrinkage(self) -> float:
        """The prior acts like this many more rows of uncorrelated outputs: d of them if d >= n."""
        return self.module.d * min(self.module.d / self.rows, 1.0) ** 2

    def _of_variances(self, relative: Array) -> Penalty:
        """In the logarithms of variances, given relative to the `expected` ones.

        Noise may be of any size below that of the data, and the prior only leans to the larger.
        Beside stated noise, it is expected to be of that size.
        """
        log = np.log(relative)
        if not self.is_noise:
            return _student(log - 1, 1.3)
        if self.stated is not None:
            return _student(log - np.log(self.stated)[: len(log)], 1.5)
        slope = _LEAN * relative / 3
        return Penalty((slope - _LEAN * (log + 1 - np.log(3))).sum(), slope - _LEAN, slope)

    @abstractmethod
    def from_value(self, gradient: Array) -> Array:
        """A Hermitian gradient in the matrix as one in the coordinates."""

    @abstractmethod
    def tangents(self) -> Array:
        """The derivative of the matrix in each coordinate, (d, d, coordinates)."""


class Variances(LearnedCovariance):
    """A diagonal matrix, searched by the logarithms of its deviations."""

    @property
    def count(self) -> int:
        return self.module.d

    def centre(self) -> None:
        self.scale, d = host(self.module.scale), self.module.d
        self.origin = np.square(host(self.raw)).sum((1, 2)).clip(1e-300) * self.scale**2
        self.reach, self.common = np.ones(d), np.ones(d, bool)

    def move(self, u: Array) -> None:
        self.variances = self.origin * np.exp(2 * u)
        self.value = np.diag(self.variances)

    def write(self) -> None:
        raw = np.zeros(self.raw.shape)
        raw[:, 0, 0] = np.sqrt(self.variances) / self.scale
        self.raw.data.copy_(torch.from_numpy(raw))

    def from_raw(self, gradient: Tensor) -> Array:
        return host(gradient)[:, 0, 0] * np.sqrt(self.variances) / self.scale

    def from_value(self, gradient: Array) -> Array:
        return 2 * gradient.diagonal().real * self.variances

    def tangents(self) -> Array:
        return 2 * self.value[..., None] * np.eye(len(self.value))

    def penalty(self) -> Penalty | None:
        if self.expected is None:
            return None
        relative = self.variances / self.expected
        value, slope, curvature = self._of_variances(relative)
        rounding = self.rows / 2 * self.floor / relative  # it keeps the system well conditioned
        return Penalty(value + rounding.sum(), 2 * (slope - rounding), 4 * (curvature + rounding))

    def information(self, pull: Array, freedom: float) -> Array:
        return pull


class Correlated(LearnedCovariance):
    """W W* for W = R (I + X) diag(exp s), with X strictly lower triangular.

    The columns of R are independent under the `others` too, and the strongest comes first. The
    coordinates s and X are then nearly independent of one another. Outputs that call for `caution`
    come last instead, as they are.

    Attributes:
        anchor: the variances that it is shrunk towards; by default its own.
    """

    anchor: Array | None = None

    @property
    def count(self) -> int:
        d, rank = self.module.d, self.module.rank
        return rank * (2 * d - rank) if self.module.complex else rank * (2 * d - rank + 1) // 2

    def centre(self) -> None:
        module, self.scale = self.module, host(self.module.scale)[:, None]
        d, rank, factor = module.d, module.rank, self.scale * host(unpack(self.raw))
        rest = sum(host(other.matrix) for other in self.others if other.d == d) + np.zeros((d, d))
        sizes = 1e-6 * rest.diagonal().real + 1e-12 * (abs(factor) ** 2).sum(1) + 1e-300
        rest = (rest if module.complex else rest.real) + np.diag(sizes)
        unit = np.sqrt(rest.diagonal().real)[:, None]
        whiten = np.linalg.cholesky(rest) / unit
        vectors, values, _ = np.linalg.svd(np.linalg.solve(whiten, factor / unit))
        values = np.pad(values.clip(1e-14 * values[0]), (0, d - rank), "edge")
        self.root, self.lower = unit * (whiten @ vectors) * values, np.tril_indices(d, -1, rank)
        if np.any(self.caution) and rank == d:  # X is then their regression on the other outputs
            order = np.argsort(self.caution, stable=True)
            self.root[order] = np.linalg.qr(self.root[order].conj().T).R.conj().T
        self.parts = np.array([1, 1j] if module.complex else [1.0])
        self.common = np.arange(self.count) < rank
        self.reach = np.where(self.common, 1.0, 3.0)

    def move(self, u: Array) -> None:
        d, rank = self.module.d, self.module.rank
        triangle, self.sizes = np.eye(d, rank, dtype=self.parts.dtype), np.exp(u[:rank])
        triangle[self.lower] = self.parts @ u[rank:].reshape(len(self.parts), -1)
        self.factor = self.root @ triangle * self.sizes
        self.value = self.factor @ self.factor.conj().T

    def write(self) -> None:
        self.raw.data.copy_(pack(torch.from_numpy(self.factor / self.scale)))

    def _joined(self, sizes: Array, triangle: Array) -> Array:
        below = self.parts.conj()[:, None] * triangle[self.lower]
        return np.concatenate([sizes.real, below.real.ravel()])

    def _from_factor(self, gradient: Array) -> Array:
        sizes = (self.factor.conj() * gradient).sum(0)
        return self._joined(sizes, self.root.conj().T @ gradient * self.sizes)

    def from_raw(self, gradient: Tensor) -> Array:
        return self._from_factor(host(unpack(gradient)) / self.scale)

    def from_value(self, gradient: Array) -> Array:
        return self._from_factor(2 * gradient @ self.factor)

    def tangents(self) -> Array:
        rows, columns = self.lower
        shear = self.root[:, rows] * self.sizes[columns]
        left = np.hstack([self.factor, *(part * shear for part in self.parts)])
        right = np.hstack([self.factor, *len(self.parts) * [self.factor[:, columns]]])
        half = left[:, None] * right.conj()
        return half + half.conj().swapaxes(0, 1)

    def penalty(self) -> Penalty | None:
        if self.expected is None:
            return None
        factor, variances, d = self.factor, self.value.diagonal().real, self.module.d
        relative = variances / self.expected
        if self.module.rank < d:  # some outputs may rightly have none of it
            mean = relative.mean(keepdims=True)
            value, slope, curvature = self._of_variances(mean)
            slope, curvature = (part * relative / mean / d for part in (slope, curvature))
        else:
            value, slope, curvature = self._of_variances(relative)
        squares = abs(factor) ** 2 / variances[:, None]
        pull = 2 * (slope / variances)[:, None] * factor
        of_sizes = 4 * curvature @ squares**2
        of_shears = 4 * (abs(self.root.T) ** 2 * (curvature / variances)) @ squares
        if self.module.rank == d:  # an inverse Wishart law, and rounding as under `Variances`
            shrinkage, deviations = self.shrinkage, np.sqrt(variances)
            anchor = variances if self.anchor is None else self.anchor
            weights = (shrinkage * anchor + self.rows * self.floor * self.expected) / variances
            inverse = np.linalg.inv(factor / deviations[:, None])
            inflation = (abs(inverse) ** 2).sum(0)  # of each variance over what the others leave
            value += np.sum(self.caution * (np.log(inflation) - 1)) / 2
            weights = weights + self.caution / inflation
            pull += (self.caution / variances)[:, None] * factor
            excess = abs(inverse) ** 2 * weights
            logdet = 2 * np.linalg.slogdet(factor / np.sqrt(anchor)[:, None])[1]
            blurred = self.value / deviations / deviations[:, None] + _BLUR * np.eye(d)
            mixed, sharp = np.linalg.slogdet(blurred / (1 + _BLUR))[1], np.linalg.inv(blurred)
            value += (shrinkage * (logdet - d) + excess.sum()) / 2 - _MIXED * mixed
            sharp = sharp - np.diag(1 - _BLUR * sharp.diagonal())
            pull -= 2 * _MIXED * sharp @ (factor / deviations[:, None]) / deviations[:, None]
            inner = shrinkage * np.eye(d) - (inverse * weights) @ inverse.conj().T
            pull += inverse.conj().T @ inner / deviations[:, None]
            if self.anchor is None:
                pull += (shrinkage * (inflation - 1) / variances)[:, None] * factor
            of_sizes += 2 * excess.sum(1) + 4 * _MIXED * (squares * (1 - squares)).sum(0)
            of_shears += 2 * _MIXED * (abs(self.root.T) ** 2 @ (1 / variances))[:, None]
            # At the optimum the data pull against this prior, and a shear feels that pull too.
            strain = (factor.conj() * pull).sum(0).real.clip(max=0)
            of_shears += ((excess.sum(1) - strain) / self.sizes**2)[:, None]
        curvature = self._joined(of_sizes, of_shears * self.sizes**2 * self.parts.sum())
        return Penalty(value, self._from_factor(pull), curvature)

    def information(self, pull: Array, freedom: float) -> Array:
        """Two directions are told apart by the degrees of freedom that both have."""
        rank = self.module.rank
        own = np.pad(pull[:rank].clip(0), (0, self.module.d - rank), "edge") / 2
        shared = np.outer(own, own[:rank]) / np.maximum.outer(own, own[:rank]).clip(1)
        return self._joined(2 * shared.diagonal(), shared * self.parts.sum())
