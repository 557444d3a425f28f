"""What the models' `save` methods call."""

from ..saving import save

__all__ = ["save"]
