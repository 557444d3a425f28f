"""A fitted model for BoTorch's acquisition functions."""

from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths

from .model import Model
from .paths import draw_paths

__all__ = ["Model"]

DrawMatheronPaths.register(Model)(draw_paths)
