"""Exact, fast Gaussian processes with operator-valued kernels."""

from . import dilation, kernels, quantum, solvers, stats, testing
from .data.observations import Observations
from .fitting import ConvergenceWarning, fit
from .joint.process import JointProcess
from .kernel_ridge import ridge, ridge_path
from .kernels import Covariance
from .models.exact import ExactModel
from .models.likelihood import GaussianNoise
from .models.storage import load
from .process.prediction import Prediction
from .process.process import GaussianProcess

__all__ = [
    "ConvergenceWarning",
    "Covariance",
    "ExactModel",
    "GaussianNoise",
    "GaussianProcess",
    "JointProcess",
    "Observations",
    "Prediction",
    "dilation",
    "fit",
    "kernels",
    "load",
    "quantum",
    "ridge",
    "ridge_path",
    "solvers",
    "stats",
    "testing",
]
