"""The distance between optimal transport maps from one reference measure."""

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ...arrays import ArrayLike, as_inputs
from ...solvers.linalg import slices
from ...solvers.terms import total
from ..scalar import squared_distances
from .bags import Measures, is_packed, pack_bags, unpack_bags
from .kernel import Verdict
from .measures import OnMeasures


class Monge(OnMeasures):
    """t = ‖T_μ - T_ν‖², for the optimal maps T from a uniform reference. Weights are scaled to 1.

    In one dimension the maps are the quantile functions, and t is exactly W₂², for samples or for
    Gaussians. In more, each sample is replaced by its map on N reference points, found once by POT
    (`pip install ".[transport]"`). That is positive definite, but only an approximation.

    Args:
        reference: points (N, p), or how many to spread over the unit cube.
    """

    def __init__(self, reference: int | ArrayLike | None = None) -> None:
        super().__init__()
        self.exact = reference is None
        self.count = reference if isinstance(reference, int) else 128
        given = (
            None
            if reference is None or isinstance(reference, int)
            else as_inputs(reference, "reference")
        )
        self.register_buffer("reference", given)

    @property
    def characteristic(self) -> Verdict:
        if self.exact:
            return Verdict(
                "yes",
                "Example 5.1, in one dimension; in more, only approximately",
            )
        return Verdict(
            "no", "Example 5.1 fails: finitely many reference points merge some measures"
        )

    def encode(self, x: ArrayLike, name: str = "x", *, batched: bool = False) -> Tensor:
        rows = pack_bags(x, name)
        if is_packed(x) or not len(rows):
            return rows
        measures = unpack_bags(rows)
        p = measures.points.shape[2]
        if measures.covariances is not None:
            if p > 1 or not self.exact or (measures.weights[:, 1:] > 0).any():
                raise ValueError(
                    "Monge takes single Gaussians in one dimension only; pass samples."
                )
            return rows
        if p == 1 and self.exact:
            return rows
        reference = self.reference
        if reference is None:
            reference = SobolEngine(p, scramble=True, seed=0).draw(self.count, dtype=torch.float64)
        if reference.shape[1] != p:
            raise ValueError(f"reference has {reference.shape[1]} dimensions, but {name} has {p}.")
        pairs = zip(measures.weights, measures.points, strict=True)
        return pack_bags([_map(reference, points[w > 0], w[w > 0]) for w, points in pairs], name)

    def squares(self, first: Measures, second: Measures) -> Tensor:
        if (first.covariances is None) != (second.covariances is None):
            raise ValueError("Monge cannot compare samples with Gaussians; pass samples of both.")
        if first.covariances is not None and second.covariances is not None:
            a, b = (
                torch.cat([m.points[:, 0], c[:, 0, 0].sqrt()], 1)
                for m, c in ((first, first.covariances), (second, second.covariances))
            )
            return squared_distances(a, b)
        if first.points.shape[2] == 1 and self.exact:
            return _quantile_squares(first, second)
        size = int((first.weights[0] > 0).sum())
        return squared_distances(*(m.points[:, :size].flatten(1) for m in (first, second))) / size


def _map(reference: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """Where each reference point is sent, on average. Sorting first makes ties break one way."""
    import ot

    order = np.lexsort(torch.column_stack([weights, points]).detach().cpu().numpy().T)
    points, masses = points[order], weights[order].detach().double().cpu().numpy()
    # Moving or stretching the target leaves the optimal plan as it is.
    centred = (points - points.mean(0)).detach().double().cpu()
    cost = -(reference.double().cpu() @ centred.T / centred.abs().max().clamp_min(1e-300)).numpy()
    uniform = np.full(len(cost), 1 / len(cost))
    plan, log = ot.emd(
        uniform, masses / masses.sum(), cost - cost.min(), numItermax=10**8, log=True
    )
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
    levels = (
        torch.cat([side[1].flatten() for side in sides] + [sides[0][1].new_zeros(1)]).sort().values
    )
    keep = torch.cat([levels.diff() > 1e-14, levels.new_ones(1, dtype=torch.bool)])
    edges = levels[keep]
    middles, widths = (edges[1:] + edges[:-1]) / 2, edges.diff().to(first.points.dtype)

    def embed(values: Tensor, levels: Tensor, part: slice) -> Tensor:
        place = torch.searchsorted(levels, middles[part].expand(len(levels), -1).contiguous())
        return values.gather(1, place) * widths[part].sqrt()

    parts = slices(len(middles), 2048)
    return total(squared_distances(*(embed(*side, part) for side in sides)) for part in parts)
