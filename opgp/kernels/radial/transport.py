"""The distance between optimal transport maps from one reference measure."""

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..._utils.arrays import ArrayLike, as_inputs
from ...linalg.matrices import slices
from ...linalg.terms import total
from ..scalar import squared_distances
from .bags import Measures
from .kernel import Memory, Verdict
from .measures import OnMeasures


class Monge(OnMeasures):
    """t = ‖T_μ - T_ν‖², for the optimal maps T from a uniform reference. Weights are scaled to 1.

    x is a list whose items are samples (m,) or (m, p), `Bag`s, or torch normal distributions.

    In one dimension the maps are by default the quantile functions, and t is exactly W₂², for
    samples or for Gaussians. In more, or with a `reference`, each sample is replaced by its map on
    N reference points, found once by POT (`pip install ".[transport]"`). That is positive definite,
    but only an approximation.

    Args:
        reference: points (N, p), or how many to spread over the unit cube. By default 128, in more
            than one dimension.

    Raises:
        ValueError: if `reference` gives no points; on evaluation, if the dimensions differ, or
            there are Gaussians other than single ones in one dimension, with no samples and no
            `reference`.
        ImportError: on evaluation, if POT is needed and is not installed.
        RuntimeError: on evaluation, if POT finds no optimal plan.

    Examples:
        >>> from opgp.kernels import distances
        >>> distance = distances.Monge()
        >>> x = distance.encode([[0.0, 1.0], [2.0, 3.0]])
        >>> distance.matrix(x, x).round().tolist()
        [[0.0, 4.0], [4.0, 0.0]]
    """

    def __init__(self, reference: int | ArrayLike | None = None) -> None:
        super().__init__()
        self._plans = Memory()
        self.exact, self.count, given = reference is None, 128, None
        if isinstance(reference, int):
            self.count = reference
        elif reference is not None:
            given = as_inputs(reference, "reference")
        if self.count < 1 or (given is not None and not len(given)):
            raise ValueError("reference must be a count of at least 1, or at least one point.")
        self.register_buffer("reference", given)

    @property
    def characteristic(self) -> Verdict:
        if self.exact:
            return Verdict("yes", "Example 5.1, in one dimension; in more, only approximately")
        return Verdict(
            "no", "Example 5.1 fails: finitely many reference points merge some measures"
        )

    def _maps(self, measures: Measures) -> Tensor:
        """(n, N·p), scaled so that squared distances are averages over the reference."""
        reference, p = self.reference, measures.points.shape[2]
        if reference is None:
            reference = SobolEngine(p, scramble=True, seed=0).draw(self.count, dtype=torch.float64)
        if reference.shape[1] != p:
            raise ValueError(f"reference has {reference.shape[1]} dimensions, but x has {p}.")

        def maps() -> Tensor:
            pairs = zip(measures.weights, measures.points, strict=True)
            return torch.stack([_map(reference, x[w > 0], w[w > 0]).flatten() for w, x in pairs])

        key = [measures.weights, measures.points, reference]
        return self._plans.recall(key, maps) / len(reference) ** 0.5

    def squares(self, first: Measures, second: Measures) -> Tensor:
        on_a_line = self.exact and first.points.shape[2] == 1
        if first.covariances is None and second.covariances is None:
            if on_a_line:
                return _quantile_squares(first, second)
            return squared_distances(self._maps(first), self._maps(second))
        sides = []
        for weights, points, covariances in (first, second):
            if covariances is None or not on_a_line or (weights[:, 1:] > 0).any():
                raise ValueError(
                    "Monge compares Gaussians only with Gaussians, in one dimension; pass samples."
                )
            sides.append(torch.cat([points[:, 0], covariances[:, 0, 0].sqrt()], 1))
        return squared_distances(*sides)


def _map(reference: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """Where each reference point is sent, on average. Sorting first makes ties break one way."""
    import ot

    order = np.lexsort(torch.column_stack([weights, points]).detach().cpu().numpy().T)
    points, masses = points[order], weights[order].detach().double().cpu().numpy()
    # Moving or stretching the target leaves the optimal plan as it is.
    centred = (points - points.mean(0)).detach().double().cpu()
    cost = -(reference.double().cpu() @ centred.T / centred.abs().max().clamp_min(1e-300)).numpy()
    uniform, masses = np.full(len(cost), 1 / len(cost)), masses / masses.sum()
    plan, log = ot.emd(uniform, masses, cost - cost.min(), numItermax=10**8, log=True)
    if log["warning"]:
        raise RuntimeError(f"The transport plan was not found: {log['warning']}")
    return len(cost) * torch.from_numpy(plan).to(points) @ points


def _quantile_squares(first: Measures, second: Measures) -> Tensor:
    """∫ (Q1 - Q2)², summed over the steps of the merged cumulative weights."""

    def steps(m: Measures) -> tuple[Tensor, Tensor]:
        values, order = m.points[..., 0].sort(1)
        levels = m.weights.detach().gather(1, order).double().cumsum(1)
        return values, levels / levels[:, -1:]

    sides = steps(first), steps(second)
    levels = torch.cat([side[1].flatten() for side in sides])
    levels = torch.cat([levels, levels.new_zeros(1)]).sort().values
    keep = torch.cat([levels.diff() > 1e-14, levels.new_ones(1, dtype=torch.bool)])
    edges = levels[keep]
    middles, widths = (edges[1:] + edges[:-1]) / 2, edges.diff().to(first.points.dtype)

    def embed(values: Tensor, levels: Tensor, part: slice) -> Tensor:
        place = torch.searchsorted(levels, middles[part].expand(len(levels), -1).contiguous())
        return values.gather(1, place) * widths[part].sqrt()

    parts = slices(len(middles), 2048)
    return total(squared_distances(*(embed(*side, part) for side in sides)) for part in parts)
