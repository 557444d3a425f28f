"""Predicted states, and what follows from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .._utils.arrays import ArrayLike
from ..data.observations import as_variances
from ..linalg.matrices import slices, white_noise
from ..process.prediction import Prediction, require_level
from ..process.process import GaussianProcess
from .objects import TOLERANCE, BitOrder, as_observables, as_states, listed, reversed_factors
from .physical import nearest
from .space import Space


@dataclass(frozen=True)
class Estimate:
    """A function of the state at m points, known by its `draws`, (count, m).

    The mean, median and bounds are those of the draws after each is cut to the function's physical
    range, from `low` to `high`. If most draws lie beyond one end, all are first moved back until
    half do, since noise that overshoots the end is no proof that the value is exactly there.

    Attributes:
        at_state: for physical draws, the value at `States.state`. Noise moves the entropy and a
            high fidelity one way only, and draws carry that bias twice. So the mean, median and
            interval take in the mirror image of the draws about this value too.
        draws: the values of the function, (count, m), before they are cut.
        low: the least value that a state can give.
        high: the greatest.

    Examples:
        >>> import torch
        >>> from opgp import quantum
        >>> draws = torch.tensor([[0.5], [0.75], [1.5]])
        >>> quantum.Estimate(draws, low=0.0, high=1.0).mean.tolist()
        [0.75]
    """

    draws: Tensor
    low: float
    high: float
    at_state: Tensor | None = None

    @property
    def mean(self) -> Tensor:
        """The mean within the physical range, (m,)."""
        return self._images.mean((0, 1))

    @property
    def median(self) -> Tensor:
        """The median within the physical range, (m,)."""
        return self._quantile(0.5)[0] if self.at_state is None else self._cut(self.at_state)

    @property
    def stddev(self) -> Tensor:
        """The standard deviation of the draws before they are cut, (m,)."""
        return self.draws.std(0)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Central bounds within the physical range.

        Args:
            level: the probability of each interval, between 0 and 1.

        Returns:
            The lower and the upper bounds, each (m,).

        Raises:
            ValueError: if `level` is not strictly between 0 and 1.
        """
        require_level(level)
        return self._quantile((1 - level) / 2).amin(0), self._quantile((1 + level) / 2).amax(0)

    @cached_property
    def _images(self) -> Tensor:
        """(1 or 2, count, m): the draws, and any mirror image of them, in the physical range."""
        if self.at_state is not None:
            return self._cut(torch.stack([self.draws, 2 * self.at_state - self.draws]))
        median = self.draws.median(0).values
        return self._cut(self.draws + (self._cut(median) - median))[None]

    def _cut(self, values: Tensor) -> Tensor:
        return values.clamp(self.low, self.high)

    def _quantile(self, share: float) -> Tensor:
        rank = min(max(round(share * (len(self.draws) + 1)), 1), len(self.draws))
        return self._images.kthvalue(rank, 1).values


class States:
    """The law of ρ at m points. Qubit 0 is the first tensor factor. It is a snapshot.

    `StateModel.predict` makes it; there is no need to call the constructor. D is the dimension of
    the whole system.

    Args:
        space: the subsystems, and the basis of their operators.
        process: the posterior of the Pauli expectations less `centres`.
        s: the points, (m, p).
        centres: the prior mean of the expectations at each point, (m, D² - 1).
        dispersion: the learned factor on the shot noise.
        unmeasured_directions: an orthonormal basis of what was never measured, (k, D² - 1).

    Attributes:
        coordinates: the `Prediction` of all D² - 1 Pauli expectations, in `space.labels` order.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels, quantum
        >>> data = quantum.Measurements.from_states([0.0, 1.0], [[1, 0], [0.6, 0.8]], errors=0.1)
        >>> fixed = kernels.Separable(RBFKernel(), torch.eye(3)).requires_grad_(False)
        >>> model = quantum.fit_states(data, kernel=fixed, excess_noise=False)
        >>> states = model.predict([0.25, 0.5, 0.75])
        >>> states.state.shape, states.expect(["X", "Z"]).mean.shape
        (torch.Size([3, 2, 2]), torch.Size([3, 2]))
    """

    def __init__(
        self,
        space: Space,
        process: GaussianProcess,
        s: Tensor,
        centres: Tensor,
        dispersion: float,
        unmeasured_directions: Tensor,
    ) -> None:
        self.space, self.s, self._unmeasured_directions = space, s, unmeasured_directions
        self._process, self._centres, self._dispersion = process, centres, dispersion
        self.coordinates = process.predict(s).shifted(centres, centres.shape[1:])

    def __len__(self) -> int:
        return len(self.s)

    def __repr__(self) -> str:
        return f"States({len(self)} points, dims={self.space.dims})"

    @property
    def mean(self) -> Tensor:
        """The posterior mean, (m, D, D). It has unit trace, and may have negative eigenvalues."""
        return self.space.states(self.coordinates.mean)

    @property
    def state(self) -> Tensor:
        """The density matrix nearest to the mean in the posterior's own metric, (m, D, D)."""
        return self.space.states(self._nearest)

    @cached_property
    def _nearest(self) -> Tensor:
        law = self.coordinates
        return nearest(self.space, law.mean[:, None], law.point_covariance, 1e-6)[:, 0]

    def expect(
        self, operators: Any, *, bit_order: BitOrder = "big", noise: ArrayLike | None = None
    ) -> Prediction:
        """Expectation values of q operators, before any projection.

        Args:
            operators: matrices (q, D, D), Pauli strings, dictionaries of their coefficients, or
                operators of Qiskit, PennyLane or QuTiP.
            bit_order: of plain Pauli strings: "big" has qubit 0 first, whatever the data had.
            noise: shot-noise variances that broadcast to (m, q), to predict new measurements of the
                values instead. The excess noise that was learned is added to them.

        Returns:
            The joint Gaussian law of the (m, q) values.

        Raises:
            ValueError: if an operator is not Hermitian or does not fit the subsystems, or a
                variance is negative.
        """
        rows = as_observables(operators, self.space, bit_order, "operators").to(self.s)
        m, q = len(self), len(rows)
        if noise is not None:
            noise = self._dispersion * as_variances(noise, self.s.new_ones(m, q) > 0, (q,))
        directions = rows[:, 1:].expand(m, -1, -1)
        law = self._process.predict(
            self.s, noisy=noise is not None, noise=noise, directions=directions
        )
        return law.shifted(rows[:, 0] + self._centres @ rows[:, 1:].T, (q,))

    def sample(
        self, count: int = 1, *, physical: bool = True, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draws the states jointly at all the points.

        Args:
            count: the number of draws.
            physical: whether to move each draw to its nearest density matrix.
            generator: the source of random numbers; by default torch's global one.

        Returns:
            Hermitian matrices of unit trace, (count, m, D, D).
        """
        draws = self.coordinates.sample(count, generator=generator)
        if physical:
            covariance = self.coordinates.point_covariance
            draws = nearest(self.space, draws.transpose(0, 1), covariance, 1e-2).transpose(0, 1)
        return self.space.states(draws)

    def _estimate(
        self,
        function: Callable[[Tensor, slice], Tensor],
        limits: tuple[float, float],
        kind: Literal["linear", "unprojected", "physical"],
        count: int,
        generator: torch.Generator | None,
    ) -> Estimate:
        """`function` takes draws (points, count, d), made apart at each point."""
        physical = kind == "physical"
        if count < 2:
            raise ValueError(f"count must be at least 2, not {count}.")
        mean, covariance, found = self.coordinates.mean, self.coordinates.point_covariance, []
        for rows in slices(len(self), 2**20 // (count * mean.shape[1])):
            variances, axes = torch.linalg.eigh(covariance[rows])
            white = white_noise(len(axes), count, mean.shape[1], like=mean, generator=generator)
            draws = mean[rows, None] + (white * variances.clamp_min(0).sqrt()[:, None]) @ axes.mT
            if kind != "linear" and len(self._unmeasured_directions):
                draws = self._any_purity(draws, generator)
            draws = nearest(self.space, draws, covariance[rows], 1e-2) if physical else draws
            found.append(function(draws, rows))
        at_state = function(self._nearest[:, None], slice(None))[:, 0] if physical else None
        return Estimate(torch.cat(found).T, *limits, at_state)

    def _any_purity(self, draws: Tensor, generator: torch.Generator | None) -> Tensor:
        """Resizes the part that was never measured, so that the purity is anything it may be."""
        unknown = draws @ self._unmeasured_directions.T @ self._unmeasured_directions
        room = (self.space.size - 1 - (draws - unknown).square().sum(-1, True)).clamp_min(0)
        share = torch.special.ndtr(white_noise(*room.shape, like=room, generator=generator))
        return draws + ((share * room).sqrt() / unknown.norm(dim=-1, keepdim=True) - 1) * unknown

    def purity(self, *, count: int = 2000, generator: torch.Generator | None = None) -> Estimate:
        """The purity tr ρ² at each point, from draws that are not projected.

        Args:
            count: the number of draws at each point, at least 2.
            generator: the source of random numbers; by default torch's global one.

        Returns:
            An estimate between 1/D and 1.

        Raises:
            ValueError: if `count` is below 2.
        """
        size = self.space.size

        def trace(draws: Tensor, _: slice) -> Tensor:
            return (1 + draws.square().sum(-1)) / size

        return self._estimate(trace, (1 / size, 1.0), "unprojected", count, generator)

    def entropy(self, *, count: int = 400, generator: torch.Generator | None = None) -> Estimate:
        """The von Neumann entropy in bits at each point, from physical draws.

        Args:
            count: the number of draws at each point, at least 2.
            generator: the source of random numbers; by default torch's global one.

        Returns:
            An estimate between 0 and log₂ D.

        Raises:
            ValueError: if `count` is below 2.
        """

        def bits(draws: Tensor, _: slice) -> Tensor:
            spectrum = torch.linalg.eigvalsh(self.space.states(draws)).clamp_min(0)
            return torch.special.entr(spectrum).sum(-1) / math.log(2)

        return self._estimate(bits, (0.0, math.log2(self.space.size)), "physical", count, generator)

    def fidelity(
        self, target: Any, *, count: int | None = None, generator: torch.Generator | None = None
    ) -> Estimate:
        """The squared fidelity (tr √(√σ ρ √σ))², as in Qiskit. QuTiP's is its root.

        If every target is pure it is linear in ρ, and draws are not projected. Otherwise they are.

        Args:
            target: σ, a ket (D,) or a density matrix (D, D), or a list or 3-D array with one for
                each point.
            count: of the draws: by default 2000, or 400 if they are projected.
            generator: the source of random numbers; by default torch's global one.

        Returns:
            An estimate between 0 and 1.

        Raises:
            ValueError: if a target is not a state of the model's subsystems, or `count` is below 2.
        """
        spectrum, vectors = torch.linalg.eigh(self._targets(target))
        if (lowest := spectrum.min() if len(self) else 0) < -10 * TOLERANCE:
            raise ValueError(f"target is not a state: it has the eigenvalue {lowest:.3g}.")
        roots = (vectors * spectrum.clamp_min(0).sqrt()[:, None])[:, None]
        pure = bool((spectrum[:, -1] > 1 - TOLERANCE).all())

        def overlap(draws: Tensor, rows: slice) -> Tensor:
            if pure:
                own = self.space.coordinates(roots[rows] @ roots[rows].mH)
                return (own[..., 0] + (own[..., 1:] * draws).sum(-1)) / self.space.size
            inner = roots[rows].mH @ self.space.states(draws) @ roots[rows]
            return torch.linalg.eigvalsh(inner).clamp_min(0).sqrt().sum(-1).square()

        count = (2000 if pure else 400) if count is None else count
        return self._estimate(
            overlap, (0.0, 1.0), "linear" if pure else "physical", count, generator
        )

    def _targets(self, target: Any) -> Tensor:
        size, m = self.space.size, len(self)
        if isinstance(target, list | tuple) and target and not isinstance(target[0], Number):
            several = not isinstance(target[0], list | tuple) or len(listed(target)) > 1
        else:
            shape = tuple(target.shape) if isinstance(target, np.ndarray | Tensor) else ()
            several = len(shape) == 3 or (shape == (m, size) and m != size)
        if several and len(target) != m:
            raise ValueError(f"target must be one state or {m} of them, not {len(target)}.")
        named = {f"target[{i}]": t for i, t in enumerate(target)} if several else {"target": target}
        matrices = as_states(list(named.items()), self.space)
        return matrices.to(self.s.device, self.s.dtype.to_complex()).expand(m, -1, -1)

    def to_qutip(self) -> list[Any]:
        """Converts `state` for QuTiP, which must be installed.

        Returns:
            A `qutip.Qobj` for each of the m points.
        """
        import qutip

        dims = list(self.space.dims)
        return [qutip.Qobj(matrix, dims=[dims, dims]) for matrix in self.state.numpy(force=True)]

    def to_qiskit(self) -> list[Any]:
        """Converts `state` for Qiskit, which must be installed.

        Returns:
            A `DensityMatrix` for each of the m points, in Qiskit's order of qubits.
        """
        from qiskit.quantum_info import DensityMatrix

        matrices = reversed_factors(self.state.cpu(), self.space.dims, 2)
        return [DensityMatrix(matrix, self.space.dims) for matrix in matrices.numpy(force=True)]
