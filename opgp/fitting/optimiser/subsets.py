"""Rows that stand for all the data where a step on all would cost too much."""

from dataclasses import replace

import torch
from torch import Tensor

from ..._utils.arrays import spread
from ..._utils.devices import fixed_order
from ...data.observations import Observations
from ...solvers import Automatic, Solver
from ...solvers.problem import Problem

DENSE_FLOPS = 1.5e10
"""The most that a step may cost on a candidate that is only one among others."""

_EXACT_VALUES = 3000  # at most, in a subset of what is solved approximately
FEW = 100  # points, below which nothing is gained


def affordable_rows(problem: Problem, solver: Solver, flops: float) -> Tensor | None:
    """Rows on which an exact step costs about `flops`, or None if one on all costs no more."""
    data, rows = problem.data, None
    count = len(data.layout.distinct)
    if not solver.exact:
        solver, most = Automatic(), max(_EXACT_VALUES // data.d, 10)
        count, rows = min(count, most), _spread_and_near(data, most) if count > most else None
    while count > FEW:
        taken = problem if rows is None else replace(problem, data=data.take(rows))
        if (excess := solver.cost(taken) / flops) <= 1.5:
            break
        count = max(FEW, int(count * min(excess ** (-1 / 3), 0.8)))
        rows = _spread_and_near(data, count)
    return rows


def _spread_and_near(data: Observations, count: int) -> Tensor:
    """The rows at `count` points: half spread over the data, half in a few tight groups.

    The groups show the short lengthscales that an even thinning would hide.
    """
    layout = data.layout
    x = data.x[layout.distinct]
    x = (x - x[:1]) / spread(x)
    order = fixed_order(len(x), x.device)
    chosen = torch.zeros(len(x), dtype=torch.bool, device=x.device)
    chosen[order[: count // 2]] = True
    for centre in order[:5]:
        distance = (x - x[centre]).square().sum(1).masked_fill(chosen, torch.inf)
        chosen[distance.argsort(stable=True)[: count // 10]] = True
    return layout.rows_at(chosen)
