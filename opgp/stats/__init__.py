"""Two-sample tests and scoring rules."""

from .scores import crps, energy_score, kernel_score
from .two_sample import TestResult, energy_distance, mmd2, two_sample_test, witness

__all__ = [
    "TestResult",
    "crps",
    "energy_distance",
    "energy_score",
    "kernel_score",
    "mmd2",
    "two_sample_test",
    "witness",
]
