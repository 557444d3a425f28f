"""Rough means and covariances of the outputs, from any kind of observations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.limits import MAX_OUTPUTS, require_at_most
from ..data.observations import Observations
from ..kernels.base import Scaling
from ..kernels.means import Mean
from ..linalg.matrices import diagonal, identity, mm, squared_modulus

FEWER_OUTPUTS = "Fit their leading principal components, or give the outputs in groups."


@dataclass(frozen=True)
class Moments:
    """Attributes:
    centre: (d,), the least-squares constant; zero if the outputs may not be centred.
    covariance: (d, d), about the centre, and positive definite.
    counts: (d,), how many values bear on each output.
    """

    centre: Tensor
    covariance: Tensor
    counts: Tensor

    @property
    def variances(self) -> Tensor:
        return diagonal(self.covariance).real

    @classmethod
    @torch.no_grad()
    def of(
        cls, data: Observations, scaling: Scaling = "each", mean: Mean | None = None
    ) -> "Moments":
        """With a `mean`, the moments are taken about it."""
        d, observed = data.d, data.observed
        require_at_most(d, MAX_OUTPUTS, "outputs in a model", FEWER_OUTPUTS)
        y = data.values.nan_to_num().to(data.dtype)
        offset = None if mean is None else mean.at(data.x.to(data.dtype.to_real()), d)
        if data.directions is None:
            a, weights = None, observed.to(y.real.dtype)
            normal, right = torch.diag(weights.sum(0)), y.sum(0)
            counts = weights.sum(0)
        else:
            a = data.directions.conj().to(y.dtype) * observed[..., None]
            flat = a.flatten(0, 1)
            normal, right = flat.mH @ flat, flat.mH @ y.flatten()
            counts = (flat != 0).sum(0).to(y.real.dtype)

        centre = y.new_zeros(d)
        if mean is None and scaling in ("each", "field", "value"):
            centre = mm(torch.linalg.pinv(normal, hermitian=True), right[:, None])[:, 0]
            centre[1:] *= scaling != "value"
        elif mean is None and scaling == "shared" and normal.sum() != 0:
            centre += right.sum() / normal.sum().real
        offset = centre.expand(len(y), d) if offset is None else offset
        residual = (y - (offset if a is None else mm(a, offset[..., None])[..., 0])) * observed

        if a is None:
            variances = squared_modulus(residual).sum(0) / counts.clamp_min(1)
        else:  # each value's square is shared among the outputs that its direction touches
            shares = squared_modulus(a)
            variances = (shares * squared_modulus(residual)[..., None]).sum((0, 1))
            variances = variances / (shares * shares.sum(-1, keepdim=True)).sum((0, 1))
        # An output that does not vary is sized by its value, or else like the others.
        size = squared_modulus(offset).mean(0)
        varies = variances > (8 * torch.finfo(y.dtype).eps) ** 2 * size
        typical = variances[varies].mean() if varies.any() else 1.0
        variances = variances.where(varies, size.where(size > 0, typical))

        correlation = identity(d, residual)
        if data.layout.cells is not None:
            residual = data.layout.arrange(residual[..., None])[..., 0]
        if a is None or data.layout.cells is not None:
            unit = residual * varies / (variances * counts.clamp_min(1)).sqrt()
            shrinkage = d / (d + len(unit))
            correlation = (1 - shrinkage) * unit.T @ unit.conj()
            diagonal(correlation).fill_(1)
        return cls(centre, correlation * torch.outer(*2 * [variances.sqrt()]), counts)
