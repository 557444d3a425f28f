"""Solvers. `solver=None` picks the cheapest exact one; an object from here asks for one."""

from ..linalg.inverse import Report
from ..linalg.krylov import NotConverged
from ..linalg.matrices import NotPositiveDefinite
from .base import Solver
from .choice import (
    Automatic,
    Band,
    Dense,
    Eigen,
    Independent,
    LowRankMixing,
    PerOutput,
    StateSpace,
    Woodbury,
)
from .inducing import Inducing
from .iterative import Iterative

__all__ = [
    "Automatic",
    "Band",
    "Dense",
    "Eigen",
    "Independent",
    "Inducing",
    "Iterative",
    "LowRankMixing",
    "NotConverged",
    "NotPositiveDefinite",
    "PerOutput",
    "Report",
    "Solver",
    "StateSpace",
    "Woodbury",
]
