"""The posterior of each summand of a process.

If f is a sum of independent parts, the data have the same covariance with a part as that part has
with itself. So its posterior is that of f, with its kernel in place of f's at the new points.
"""

import copy

from torch import Tensor

from .._utils.arrays import ArrayLike
from ..kernels import OperatorKernel, Scaled, Sum
from ..kernels.means import Mean
from ..kernels.summands import named_summands
from ..solvers.base import Conditioning
from ..solvers.exact import Exact
from .prediction import Prediction
from .process import GaussianProcess


class _Component(GaussianProcess):
    """A part of the process that `given` was solved under."""

    def __init__(self, given: Conditioning, kernel: OperatorKernel, mean: Mean | None) -> None:
        super().__init__(given.problem.kernel)
        self._given, self._prior = copy.copy(given), (kernel, mean or Mean(None))
        vars(self._given)["has_prior_draws"] = False  # draws of one part do not simulate the data

    def conditioning(self) -> Conditioning:
        return self._given

    def _frozen_prior(
        self, given: Conditioning | None, x: Tensor | None
    ) -> tuple[OperatorKernel, Mean]:
        return self._prior


def predict_components(
    given: Conditioning, x: ArrayLike, directions: ArrayLike | None
) -> dict[str, Prediction]:
    """The laws at x of the mean and of each summand of the kernel."""
    kernel, mean = given.problem.kernel, given.problem.mean
    parts = named_summands(kernel, taken=("mean",))
    if mean.around(kernel) is not kernel:  # the last summand is the doubt about the mean
        parts["mean"] = parts.popitem()[1]
    silent: dict[str, OperatorKernel] = {name: Scaled(part, 0.0) for name, part in parts.items()}
    if isinstance(given, Exact) and given.inverse.system.is_markov:
        # The smoother finds each term's states by its position, so the others keep their places.
        parts = {name: Sum(*{**silent, name: part}.values()) for name, part in parts.items()}
    components = {"mean": _Component(given, parts.pop("mean", next(iter(silent.values()))), mean)}
    components |= {name: _Component(given, part, None) for name, part in parts.items()}
    return {name: part.predict(x, directions=directions) for name, part in components.items()}
