"""Lazy block Gram matrices, as `linear_operator.LinearOperator`s."""

from .block import BlockOperator
from .linear_map import LinearMap
from .noise import noise_blocks

__all__ = ["BlockOperator", "LinearMap", "noise_blocks"]
