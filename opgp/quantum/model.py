"""A fitted family of states."""

import os
from collections.abc import Callable, Sequence
from itertools import product
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_inputs
from ..fitting import Search
from ..kernels.algebra import summands
from ..models.exact import ExactModel
from ..models.summary import describe, indented
from ..process.latent import matching_points
from ..saving import save
from ..solvers import Report
from ..solvers.exact import exactly
from .diagnostics import Diagnostics, Suggestion, information
from .objects import BitOrder, as_povm, as_states, common_dims, listed, numbered
from .shots import as_confusion, as_setting, setting_effects
from .space import Space
from .states import States

Simulator = Callable[[Any], Any]
"""Maps one point, a float or an array (p,), to a ket or a density matrix."""


def simulated(simulator: Simulator | None, space: Space, s: Tensor) -> Tensor:
    """The prior mean f at each point, (n, d). Without a simulator, the maximally mixed state's."""
    if simulator is None or not len(s):
        return s.new_zeros(len(s), space.size**2 - 1)
    points = s[:, 0].tolist() if s.shape[1] == 1 else s.numpy(force=True).copy()
    states = as_states([(f"mean({point})", simulator(point)) for point in points], space)
    return space.coordinates(states)[:, 1:].to(s)


class StateModel(nn.Module):
    """A fitted family of states ρ(s), which `fit_states` returns.

    Args:
        space: the operators of the system, of dimension D. Each argument is kept as an attribute.
        regression: the `ExactModel` of the D² - 1 Pauli expectations less the simulator's.
        search: the kernels that were compared.
        simulator: the `mean` of `fit_states`, or None for the maximally mixed state.
        dispersion: the factor on the shot noise, by which circuits at one point disagree.
        scatter: the χ² of the readings about the estimates pooled at each point.
        spare: the degrees of freedom of that χ².
        blind: (k, D² - 1), an orthonormal basis of the directions that were measured nowhere.

    Examples:
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import quantum
        >>> counts = [{"0": 95, "1": 5}, {"0": 60, "1": 40}, {"0": 20, "1": 80}]
        >>> data = quantum.Measurements.from_counts([0, 1, 2], "Z", counts, bit_order="big")
        >>> model = quantum.fit_states(data, kernel=RBFKernel(), excess_noise=False)
        >>> model.diagnose().unmeasured
        ['X', 'Y']
        >>> model.suggest([0.5, 1.5]).gains.shape
        torch.Size([2, 3])
    """

    def __init__(
        self,
        space: Space,
        regression: ExactModel,
        search: Search,
        *,
        simulator: Simulator | None,
        dispersion: float,
        scatter: float,
        spare: int,
        blind: Tensor,
    ) -> None:
        """`scatter`, `spare` and `blind` are the `scatter`, `scatter_freedom` and
        `unmeasured_directions` of `Pooled`."""
        super().__init__()
        self.space, self.regression, self.search = space, regression, search
        self.simulator, self.dispersion = simulator, dispersion
        self.scatter, self.spare, self.blind = scatter, spare, nn.Buffer(blind)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the pooled data and the hyperparameters to one file, for `opgp.load`.

        Args:
            path: the file, which is replaced if it exists.

        Raises:
            ValueError: if the model was changed so that its constructors do not rebuild it.
            OSError: if the file cannot be written.
        """
        save(self, path)

    @property
    def report(self) -> Report:
        """Which solver serves the model, and why."""
        return self.regression.report

    def predict(self, s: ArrayLike) -> States:
        """The posterior of the states at any points.

        Args:
            s: the points, (m,) or (m, p), or one number.

        Returns:
            The `States` at the m points.

        Raises:
            ValueError: if s is not finite or has other columns than the data, or the simulator does
                not give a state at one of the points.
        """
        points = as_inputs([s] if isinstance(s, Real) else s, "s").detach()
        regression = self.regression
        points = matching_points(points, regression.data.x, regression.kernel, "s")
        centres = simulated(self.simulator, self.space, points)
        with torch.no_grad():
            regression.process.conditioning()
        return States(
            self.space, regression.process.snapshot(), points, centres, self.dispersion, self.blind
        )

    @torch.no_grad()
    def diagnose(self, level: float = 0.95) -> Diagnostics:
        """Held-out coverage, overdispersion and the directions never measured.

        Args:
            level: the probability of the intervals whose coverage is counted, between 0 and 1.

        Returns:
            The `Diagnostics`, which print as a summary.

        Raises:
            ValueError: if `level` is not between 0 and 1.
        """
        space, model = self.space, self.regression
        data, held_out = model.data, model.loo()
        assert data.directions is not None and data.noise is not None
        seen, (lower, upper) = data.observed, held_out.interval(level)
        coverage = ((lower <= data.y) & (data.y <= upper))[seen].double().mean().item()

        given = exactly(model.process.conditioning(), "diagnose")
        noise, precision = given.inverse.system.noise, given.inverse.factorization.inverse_blocks()
        freedom = (noise * precision).sum().item()  # tr(I - hat matrix)
        fitted = (data.directions @ model.predict(data.x).mean[..., None])[..., 0]
        misfit = ((data.y - fitted).square() / data.noise)[seen].sum().item() * self.dispersion
        overdispersion = (misfit + self.scatter) / max(freedom + self.spare, 1.0)

        shares = self.blind.square().sum(0).tolist()
        names = [label for label, share in zip(space.labels, shares, strict=True) if share > 1e-6]
        traceless = torch.nn.functional.pad(self.blind, (1, 0))
        operators = space.operators(traceless) * space.size
        return Diagnostics(level, coverage, overdispersion, names, operators)

    @torch.no_grad()
    def suggest(
        self,
        s: ArrayLike,
        settings: Sequence[Any] | None = None,
        *,
        shots: int = 1000,
        bit_order: BitOrder = "big",
        readout: ArrayLike | None = None,
    ) -> Suggestion:
        """The circuit with the most expected information about the state.

        Args:
            s: the candidate points, (m,) or (m, p), or one number.
            settings: the candidate Pauli settings or POVMs. By default, all Pauli settings.
            shots: that the circuit would get.
            bit_order: of the settings, given or returned.
            readout: as for `Measurements.from_counts`; it applies to Pauli settings.

        Returns:
            A `Suggestion` of the best point and setting, with the gains of all, (m, settings).

        Raises:
            ValueError: if there is no candidate or no shot, a setting is no measurement of these
                subsystems, `readout` is invalid, or `predict` refuses s.
        """
        qubits, states = len(self.space.dims), self.predict(s)
        if settings is None:
            settings = ["".join(letters) for letters in product("XYZ", repeat=qubits)]
        settings = [settings] if isinstance(settings, str) else list(settings)
        if shots < 1 or not len(states) or not len(settings):
            raise ValueError("suggest needs at least one point, one setting and one shot.")
        law, confusion = states.coordinates, as_confusion(readout, 2, qubits)
        mean, covariance = law.mean, law.point_covariance
        drift = sum((m(mean.dtype) for m in self.regression.noise_modules), 0 * covariance[0])
        columns, named, effective = [], numbered(settings, "settings"), shots / self.dispersion
        povms = {name: listed(setting) for name, setting in named if not isinstance(setting, str)}
        every_effect = (pair for name, povm in povms.items() for pair in numbered(povm, name))
        common_dims(every_effect, self.space.dims)
        for name, setting in named:
            if name in povms:
                effects = as_povm(povms[name], self.space, name)
            elif self.space.is_qubits:
                letters = as_setting(setting, qubits, name, bit_order)
                effects = setting_effects(letters, confusion)
            else:
                raise ValueError("Pauli settings need qubits; pass a list of POVMs as settings.")
            columns.append(information(effects.to(mean), mean, covariance, drift, effective))
        gains = torch.stack(columns, 1)
        point, best = divmod(int(gains.argmax()), len(columns))
        where = states.s[point] if states.s.shape[1] > 1 else states.s[point].item()
        return Suggestion(where, settings[best], gains.max().item(), gains)

    def __str__(self) -> str:
        regression = self.regression
        learned = summands(regression.kernel)[: -1 if len(self.blind) else None]
        with torch.no_grad():
            lines = [f"StateModel of {len(regression.data)} points, dims={self.space.dims}"]
            lines += [line for part in learned for line in describe(part)]
            lines.append(f"Shot noise times {self.dispersion:.3g}")
            for module in regression.noise_modules:
                lines += ["Drift between points, by Pauli weight", *indented(describe(module))]
        return "\n".join([*lines, str(self.search), str(self.report)])
