"""A mean that is linear in the inputs, with its coefficients integrated out.

The coefficients have a normal prior about their least-squares values, thousands of times wider in
variance than the scatter of y about that fit. It is shaped by the design, as Zellner's g-prior is,
so nothing depends on the units or the origin of x or y. Its covariance is a factored term of the
kernel, which the exact solvers take as a low-rank update. In the limit of a flat prior this is
generalised least squares, universal kriging and restricted maximum likelihood.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._utils.arrays import pack, spread, unpack, with_precision
from .._utils.memory import require_memory
from ..data.layout import fold
from ..data.observations import Observations
from ..data.schema import Schema
from ..kernels import Factored, OperatorKernel, Sum, as_operator_kernel
from ..kernels.means import Mean, MeanLike
from ..linalg.matrices import identity, mm, squared_modulus
from ..linalg.terms import FactoredTerm
from ..solvers.base import Conditioning
from .moments import Moments


@dataclass(frozen=True)
class Coefficients:
    """The intercept and the slopes of a linear mean, in the units of x and y. It prints as a table.

    Attributes:
        names: "intercept", and then the names of the p input columns that have a slope.
        estimate: the posterior means, (1 + p, d), or (1 + p,) for a one-dimensional y. The
            intercept is the mean at x = 0.
        standard_error: their posterior deviations, given the hyperparameters. It is infinite for
            a constant column, whose slope is 0, and very large for collinear ones.
        outputs: the names of the outputs, if they have any.
    """

    names: tuple[str, ...]
    estimate: Tensor
    standard_error: Tensor
    outputs: tuple[str, ...] | None = None

    def __str__(self) -> str:
        rows = [["", *self.outputs]] if self.outputs else []
        for name, *both in zip(self.names, self.estimate, self.standard_error, strict=True):
            pairs = zip(*(values.flatten().tolist() for values in both), strict=True)
            rows.append([f"{name}:", *(f"{value:.6g} ± {error:.2g}" for value, error in pairs)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class LinearMean(Mean):
    """Output a has the mean (1, x - centre) · basis[a] · (weights[a] + deviations[a] · z_a).

    The z_a are standard normal. Calling it gives the value at z = 0, and `around` adds the rest to
    a kernel. The shapes are (p,), (d, 1 + p, 1 + p), (d, 1 + p) and (d,). If `columns` are given,
    x is cut to those.
    """

    def __init__(
        self,
        centre: Tensor,
        basis: Tensor,
        weights: Tensor,
        deviations: Tensor,
        columns: Sequence[int] | None = None,
    ) -> None:
        super().__init__(None)
        self.columns = None if columns is None else list(columns)
        d, r = weights.shape
        if (centre.shape, basis.shape, deviations.shape) != ((r - 1,), (d, r, r), (d,)):
            raise ValueError("The parts of a linear mean disagree in their shapes.")
        self.register_buffer("centre", centre)
        self.register_buffer("basis", basis)
        self.register_buffer("raw_weights", pack(weights))
        self.register_buffer("deviations", deviations)

    @classmethod
    @torch.no_grad()
    def of(cls, data: Observations, columns: Sequence[int] | None = None) -> "LinearMean":
        """With its prior taken from the data, which are on the modelled scale."""
        d, seen, dtype = data.d, data.observed, data.dtype.to_real()
        used = slice(None) if columns is None else list(columns)
        x, spreads = data.x.double()[:, used], spread(data.x.double())[used]
        centre, varies = x[0] + (x - x[0]).mean(0), (x != x[0]).any(0)
        scales = nn.functional.pad(varies / spreads, (1, 0), value=1.0)
        design = nn.functional.pad(x - centre, (1, 0), value=1.0) * scales
        reading = None if data.directions is None else data.directions.conj() * seen[..., None]
        counts = (seen if reading is None else (reading != 0).sum(1)).to(x)  # (n, d)
        normal = torch.stack([design.T @ (design * c[:, None]) for c in counts.T])
        values, vectors = torch.linalg.eigh(normal / counts.sum(0).clamp_min(1)[:, None, None])
        determined = values > max(1e-12, (1000 * torch.finfo(dtype).eps) ** 2)
        if (short := counts.sum(0) <= determined.sum(1)).any():
            a = int(short.nonzero()[0])
            raise ValueError(
                f'mean="linear" needs more values of each output than it has coefficients, but '
                f"output {a} has {int(counts[:, a].sum())} for {len(scales)}. Drop some columns "
                "of x, or that output."
            )
        # A direction that the data leave open keeps a wide prior, so it widens the predictions.
        basis = scales[:, None] * vectors * values.where(determined, 1).rsqrt()[:, None]
        mean = cls(centre, basis, x.new_zeros(d, len(scales)), x.new_ones(d), columns)
        features = mean._factors(data.x.double()).mT
        features = (
            features * seen[..., None]
            if reading is None
            else mm(with_precision(reading, x.dtype), features)
        ).flatten(0, 1)
        inverse = torch.linalg.pinv(features.mH @ features, hermitian=True, rtol=1e-10)
        y = with_precision(data.values, x.dtype).nan_to_num().reshape(-1, 1)
        mean.raw_weights = pack(mm(inverse, mm(features.mH, y)).reshape(d, -1))
        variances = Moments.of(data, mean=mean).variances
        variances = variances if data.noise is None else variances + _level(data.noise, seen, d)
        # Rounding errors grow with the width of the prior, so single precision has a narrower one.
        mean.deviations = (variances * torch.finfo(dtype).eps ** -0.25).sqrt()
        return mean.to(dtype)

    @property
    def weights(self) -> Tensor:
        return unpack(self.raw_weights)

    def _design(self, x: Tensor) -> Tensor:
        if self.columns is not None:
            x = x[:, [j for j in self.columns if j < x.shape[1]]]
        if x.shape[1] != len(self.centre):
            raise ValueError(f"x has {x.shape[1]} columns, but the linear mean {len(self.centre)}.")
        return nn.functional.pad(x - self.centre.to(x), (1, 0), value=1.0)

    def _value(self, design: Tensor) -> Tensor:
        weights = with_precision(self.weights, design.dtype)[..., None]
        return mm(design, mm(self.basis.to(design), weights)[..., 0].T)

    def _loadings(self, design: Tensor) -> Tensor:
        """(n, d, d (1 + p)): what each z adds to each output."""
        (n, r), d = design.shape, len(self.basis)
        job, remedy = f"A linear mean of {d:,} outputs", "Fit them in groups, or a constant mean."
        require_memory(2 * n * r * d**2 * design.element_size(), design.device, job, remedy)
        own = (design @ (self.basis * self.deviations[:, None, None]).to(design)).transpose(0, 1)
        return (identity(d, own)[..., None] * own[:, :, None]).flatten(2)

    def _factors(self, x: Tensor) -> Tensor:
        return self._loadings(self._design(x)).mT

    def forward(self, x: Tensor) -> Tensor:
        return self._value(self._design(x))

    def around(self, kernel: OperatorKernel) -> OperatorKernel:
        return Sum(kernel, Factored(self._factors))

    def coefficients(self, given: Conditioning, schema: Schema) -> Coefficients:
        """They are values of the mean at the rows of a design, and are predicted as such."""
        design = identity(1 + len(self.centre), given.x)
        design[0, 1:] = -self.centre
        loadings = self._loadings(design)
        cross = fold(FactoredTerm(loadings, self._factors(given.x).mT), None, given.folded)
        estimate = self._value(design) + cross.matmul(given.weights)[..., 0]
        prior = squared_modulus(loadings).sum(-1)
        variance = (prior - given.explain((cross,), "variance", prior)).maximum(
            16 * torch.finfo(prior.dtype).eps * prior
        )
        shape = len(design), *given.problem.data.output_shape
        error = variance.sqrt().where(prior > 0, torch.inf)
        columns = [str(column) for column in schema.inputs or ()]
        if len(columns) != given.x.shape[1]:
            columns = [f"x{j}" for j in range(given.x.shape[1])]
        columns = columns if self.columns is None else [columns[j] for j in self.columns]
        named = schema.outputs and len(schema.outputs) == len(self.basis)
        outputs = tuple(map(str, schema.outputs or ())) if named else None
        return Coefficients(
            ("intercept", *columns), estimate.reshape(shape), error.reshape(shape), outputs
        )


def _level(noise: Tensor, seen: Tensor, d: int) -> Tensor:
    """The mean known variance of each column of y, or of all if the columns are not the outputs."""
    levels = noise.where(seen, torch.nan).nanmean(0)
    return (levels if len(levels) == d else levels.nanmean()).nan_to_num()


def named_mean(
    mean: MeanLike | Literal["linear"],
    data: Observations,
    kernel: Kernel | None,
    categorical: Sequence[str | None] = (),
) -> MeanLike:
    """The mean for these data, on the modelled scale, if it is given by name, or else itself.

    The columns that have a name in `categorical` get no slope: the kernel compares their levels.
    """
    if not isinstance(mean, str):
        return mean
    if mean != "linear":
        raise ValueError(
            f'mean must be "linear", a constant, a function or a module, not {mean!r}.'
        )
    if kernel is not None and as_operator_kernel(kernel).ragged:
        raise ValueError('mean="linear" needs x with fixed columns, but x holds measures.')
    numeric = [j for j, name in enumerate(categorical) if not name]
    return LinearMean.of(data, numeric if any(categorical) else None)
