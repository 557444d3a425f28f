"""How files hold a `StateModel`."""

import math
from operator import attrgetter
from typing import Any

from torch import Tensor

from ..models import declarations
from ..models.exact import ExactModel
from ..saving import declare
from .model import StateModel, simulated
from .space import Space


def _model(
    dims: tuple[int, ...],
    regression: ExactModel,
    search: Any,
    dispersion: float,
    scatter: float,
    spare: int,
    blind: Tensor,
    simulator: Any = None,
) -> StateModel:
    size = math.isqrt(regression.data.d + 1)
    if size**2 != regression.data.d + 1:
        raise ValueError("the regression does not have one output for each coordinate of a state")
    pooled: dict[str, Any] = {"dispersion": dispersion, "scatter": scatter, "spare": spare}
    space = Space.of(size, dims)
    return StateModel(space, regression, search, simulator=simulator, blind=blind, **pooled)


def _probe(model: StateModel, x: Tensor | None) -> dict[str, Tensor]:
    found = declarations.probe(model.regression, x)
    states = model.space.states(simulated(model.simulator, model.space, found["x"]))
    return found | {"mean": states.flatten()}


declare(StateModel, _model, probe=_probe, dims=attrgetter("space.dims"))
