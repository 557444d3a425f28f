"""Quantum states with error bars, from measurements at other times or parameters."""

from .diagnostics import Diagnostics, Suggestion
from .fitting import fit_states
from .local import LocalObservables
from .measurements import Measurements
from .model import StateModel
from .states import Estimate, States

__all__ = [
    "Diagnostics",
    "Estimate",
    "LocalObservables",
    "Measurements",
    "StateModel",
    "States",
    "Suggestion",
    "fit_states",
]
