"""Ridge regression at one penalty: the posterior mean, read as a minimiser."""

import math

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.arrays import ArrayLike
from .._utils.guards import guarded
from ..data.observations import NoiseSource, Observations
from ..dilation import Element
from ..kernels import Coupling, as_operator_kernel
from ..kernels.functional import space_of
from ..kernels.spaces import FunctionSpace
from ..linalg.matrices import on_rows
from ..process.process import GaussianProcess
from ..solvers import Report, Solver
from ..solvers.exact import Exact, exactly


def curve_space(kernel: Kernel, data: Observations) -> FunctionSpace | None:
    """The kernel's space of functions, if each row of y is a whole curve in it."""
    space = space_of(kernel)
    return space if space is not None and data.directions is None and space.d == data.d else None


def weighted(kernel: Kernel, data: Observations) -> Observations:
    """`data` with L̃ as its noise: what it has, or else the identity on its values.

    For whole curves the identity is that of L², so the fit converges as their grid is refined.
    """
    if not isinstance(data, Observations):
        raise TypeError(f"data must be an opgp.Observations(x, y), not {type(data).__name__}.")
    if not len(data):
        raise ValueError("Nothing is observed: data has no rows.")
    data = data.following(kernel)
    if data.noise is not None or data.noise_covariance is not None or data.sources:
        return data
    if (space := curve_space(kernel, data)) is not None:
        return data.replace(noise_covariance=space.white_noise[None].to(data.x))
    return data.replace(noise=data.x.new_ones(1, data.values.shape[1]))


class _Times(Coupling):
    def __init__(self, coupling: Coupling, factor: float) -> None:
        super().__init__(*coupling.output_shape)
        self.coupling, self.factor = coupling, factor

    def forward(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.factor * self.coupling(dtype)


def _penalised(data: Observations, penalty: float) -> Observations:
    if penalty == 1:
        return data
    known = {"noise": data.noise, "noise_covariance": data.noise_covariance}
    sources = tuple(
        NoiseSource(
            _Times(m, penalty) if isinstance(m, Coupling) else as_operator_kernel(m) * penalty, rows
        )
        for m, rows in data.sources
    )
    scaled = {name: penalty * tensor for name, tensor in known.items() if tensor is not None}
    return data.replace(sources=sources, **scaled)


@guarded
class Ridge:
    """The F that minimises r* L̃⁻¹ r + penalty · ‖F‖², where r holds the residuals y - ⟨a, F(s)⟩.

    It is F = Σ_j K(·, s_j) a_j c_j with c = (K̃ + penalty · L̃)⁻¹ y. If L̃ is singular, the residuals
    are confined to its range.

    `ridge` makes it.

    Args:
        process: the posterior under the noise penalty · L̃.
        penalty: the weight of ‖F‖².

    Attributes:
        process: the posterior under the noise penalty · L̃. Its mean is F, and they share one
            factorization and the kernel's parameters.

    Examples:
        >>> import opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> found = opgp.ridge(RBFKernel(), opgp.Observations([0.0], [2.0]))
        >>> round(found.norm.item(), 6), round(found.objective.item(), 6)
        (1.0, 2.0)
    """

    def __init__(self, process: GaussianProcess, penalty: float) -> None:
        self.process, self.penalty = process, penalty

    def __repr__(self) -> str:
        return f"Ridge({self.process.data!r}, penalty={self.penalty:g})"

    def predict(
        self, x: ArrayLike, *, directions: ArrayLike | None = None, at: ArrayLike | None = None
    ) -> Tensor:
        """Evaluates F.

        Like the other results it has no gradient in the kernel's parameters; `process` has.

        Args:
            x: m points, (m,) or (m, p).
            directions: vectors a, (m, d) or (m, q, d), to get ⟨a, F(s)⟩ in place of F(s).
            at: for outputs that are curves, the positions at which to evaluate each curve.

        Returns:
            F(x), (m, d), or (m,) if y was one-dimensional. With `directions` it is (m,) or (m, q),
            and with `at` it has a column for each position.
        """
        return self.process.detach().predict(x, directions=directions, at=at).mean

    def _solved(self) -> tuple[Exact, Tensor, Tensor]:
        given = exactly(self.process.detach().conditioning(), "ridge")
        y = given.problem.residual(given.inverse.system)
        return given, y, given.inverse.solve(y)

    @property
    def report(self) -> Report:
        """Which solver served the regression, and why."""
        return self._solved()[0].inverse.report

    @property
    def coefficients(self) -> Tensor:
        """The coefficients c, in the shape of y, with zero at its gaps."""
        given, _, solution = self._solved()
        data = given.problem.data
        values = data.layout.restore(solution[..., 0], data.values).where(data.observed, 0)
        return values.reshape(len(data), *data.row_shape)

    @property
    def function(self) -> Element:
        """F, as an element of the RKHS."""
        given = self._solved()[0]
        problem, weights = given.problem, given.weights
        if (folded := given.folded) is not None:
            weights = on_rows(folded.mH, weights)
        return Element(problem.kernel, problem.x, weights[..., 0])

    @property
    def norm(self) -> Tensor:
        """‖F‖ in the RKHS, as a tensor with no axes."""
        return self.function.norm()

    @property
    def objective(self) -> Tensor:
        """The minimum, penalty · y* c, as a tensor with no axes."""
        _, y, solution = self._solved()
        return self.penalty * (y.conj() * solution).sum().real


@guarded
def ridge(
    kernel: Kernel, data: Observations, *, penalty: float = 1.0, solver: Solver | None = None
) -> Ridge:
    """Kernel ridge regression. Nothing is centred, rescaled or learned.

    Args:
        kernel: a kernel with as many outputs as the data.
        data: the observations. Their noise, of whichever kinds, is L̃. If they have none, L̃ is the
            identity.
        penalty: the weight of ‖F‖², at least 0. Zero interpolates.
        solver: an exact solver from `opgp.solvers`; by default the cheapest.

    Returns:
        The F that minimises r* L̃⁻¹ r + penalty · ‖F‖², for the residuals r.

    Raises:
        TypeError: if `data` is not an `Observations`.
        ValueError: if `penalty` is negative or not finite, `data` has no rows or other outputs than
            the kernel, `solver` is approximate, or y cannot occur.

    Examples:
        >>> import opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> data = opgp.Observations([0.0, 0.5, 1.0, 1.5], [0.0, 0.5, 0.8, 1.0])
        >>> opgp.ridge(RBFKernel(), data, penalty=0.1).predict([0.25, 0.75]).shape
        torch.Size([2])
    """
    if not 0 <= penalty < math.inf:
        raise ValueError(f"penalty must be a number ≥ 0, not {penalty}.")
    data = weighted(kernel, data)
    prior = GaussianProcess(kernel, complex=data.dtype.is_complex)
    result = Ridge(prior.given(_penalised(data, float(penalty)), solver=solver), float(penalty))
    with torch.no_grad():
        result._solved()[0].require_range()
    return result
