"""Values that stay in a model's data but are not modelled: outliers, and rows pasted twice."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.observations import Observations
from ..linalg.factorization import Extent, is_joint
from ..process.prediction import Prediction


@dataclass(frozen=True)
class Aside:
    """Which values of a table are not modelled.

    Attributes:
        outliers: (n, q), boolean.
        originals: (n,), for each row the first one that is its exact copy, as a rule itself.
    """

    outliers: Tensor
    originals: Tensor

    def __post_init__(self) -> None:
        rows = torch.arange(len(self.outliers), device=self.outliers.device)
        kinds = self.outliers.dtype, self.outliers.ndim, self.originals.dtype, self.originals.shape
        valid = kinds == (torch.bool, 2, torch.long, rows.shape)
        if not valid or ((self.originals > rows) | (self.originals < 0)).any():
            raise ValueError("what is set aside needs a truth value and an earlier row for each")

    @classmethod
    def nothing(cls, data: Observations) -> "Aside":
        return cls(torch.zeros_like(data.observed), torch.arange(len(data), device=data.x.device))

    @property
    def copies(self) -> Tensor:
        """(n,): which rows repeat an earlier one."""
        return self.originals != torch.arange(len(self.originals), device=self.originals.device)

    @property
    def mask(self) -> Tensor:
        return self.outliers | self.copies[:, None]

    def fitted_to(self, data: Observations) -> "Aside":
        """For data that begin with the same rows, on their device."""
        outliers, originals = vars(Aside.nothing(data)).values()
        n, q = self.outliers.shape
        if n > len(data) or q > outliers.shape[1]:
            raise ValueError("more is set aside than the data hold")
        outliers[:n, :q], originals[:n] = (
            self.outliers.to(data.x.device),
            self.originals.to(data.x.device),
        )
        return Aside(outliers, originals)

    def restore(self, held_out: Prediction, plain: Prediction) -> Prediction:
        """Outliers get the `plain` prediction, from which they are left out as it is. A copy gets
        what its original has."""
        rows, outliers = self.originals, self.outliers

        def covariance(extent: Extent) -> Tensor:
            own, other = held_out._covariance(extent), plain._covariance("variance").real
            if not is_joint(extent) and extent != "variance":
                touched = outliers[:, :, None] | outliers[:, None]
                return other.diag_embed().to(own.dtype).where(touched, own)[rows]
            return other.where(outliers, own)[rows]

        mean = plain._mean.where(outliers, held_out._mean)[rows]
        return Prediction(mean, covariance, held_out._draw, shape=held_out._shape)


def without(data: Observations, mask: Tensor) -> Observations:
    """With gaps at those values."""
    if not mask.any():
        return data
    result = data.map(lambda tensor: tensor)
    result.y = data.y.masked_fill(mask.view(data.y.shape), torch.nan)
    return result
