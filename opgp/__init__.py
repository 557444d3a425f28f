"""Exact, fast Gaussian processes with operator-valued kernels."""

import importlib

from . import dilation, kernels, likelihoods, quantum, solvers, stats, testing
from .data.observations import Observations
from .fitting import ConvergenceWarning, fit
from .joint.process import JointProcess
from .kernel_ridge import ridge, ridge_path
from .kernels import Covariance
from .models.exact import ExactModel
from .models.likelihood import GaussianNoise
from .process.prediction import Prediction
from .process.process import GaussianProcess
from .saving import load
from .variational import MultiOutputLikelihood, VariationalModel

for _package in (
    "kernels",
    "likelihoods",
    "models",
    "fitting",
    "joint",
    "quantum",
):  # Each lets files hold its types.
    importlib.import_module(f"{__name__}.{_package}.declarations")

__all__ = [
    "ConvergenceWarning",
    "Covariance",
    "ExactModel",
    "GaussianNoise",
    "GaussianProcess",
    "JointProcess",
    "MultiOutputLikelihood",
    "Observations",
    "Prediction",
    "VariationalModel",
    "dilation",
    "fit",
    "kernels",
    "likelihoods",
    "load",
    "quantum",
    "ridge",
    "ridge_path",
    "solvers",
    "stats",
    "testing",
]
