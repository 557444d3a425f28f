"""Solvers. `solver=None` picks the cheapest exact one; an object from here asks for one."""

from ..linalg.inverse import Report
from ..linalg.krylov import NotConverged
from ..linalg.matrices import NotPositiveDefinite
from ..linalg.plans import Solver
from .approximate import Inducing, Iterative
from .named import Band, Dense, Eigen, Independent, LowRankMixing, PerOutput, StateSpace, Woodbury

__all__ = [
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
