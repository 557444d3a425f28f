"""The two solvers that are not exact, and run only on request."""

from dataclasses import InitVar, dataclass, field
from numbers import Integral, Number

import torch

from .._utils.arrays import ArrayLike, as_inputs
from ..linalg.plans import Solver


class Approximate(Solver):
    """It never forms the Gram matrix, and needs noise on every value."""


def _require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Iterative(Approximate):
    """Conjugate gradients on kernel products in tiles: time quadratic and memory linear in n.

    Args:
        tolerance: by default 1e-6, or 1e-3 in single precision. A solve's true residual is at most
            this fraction of its right-hand side, both in units of the noise. A variance is never
            too small, and at most this fraction too large.
        max_iterations: after which it raises `NotConverged`.
        rank: of the Nyström preconditioner, which takes memory n · rank. By default 10 √n, or what
            a quarter of the free memory holds.
        probes: random vectors for the log-determinant, whose standard error is in the report.
        generator: seeds them, once. By default every solver has the same ones.
        distributed: whether to share each product among the processes of `torch.distributed`.
            All must make the same calls on the same data.
    """

    tolerance: float | None = None
    max_iterations: int = 1000
    rank: int | None = None
    probes: int = 16
    generator: InitVar[torch.Generator | None] = None
    distributed: bool = False
    seed: int = field(default=0, init=False, repr=False)

    def __post_init__(self, generator: torch.Generator | None) -> None:
        if self.tolerance is not None and not 0 < self.tolerance < 1:
            raise ValueError(f"tolerance must lie between 0 and 1, not {self.tolerance}.")
        _require_count("max_iterations", self.max_iterations)
        _require_count("rank", 1 if self.rank is None else self.rank)
        _require_count("probes", self.probes, 2)
        if generator is not None:
            seed = torch.randint(2**62, (), generator=generator, device=generator.device)
            object.__setattr__(self, "seed", int(seed))


class Inducing(Approximate):
    """The collapsed variational bound of Titsias (2009): time linear in n, and memory O(M²).

    Args:
        points: where the process is summarised, like x; or how many of the data's points to use,
            which are then spread as evenly as possible. Each brings d of the M inducing values.
            A tensor that requires a gradient gets one.
    """

    def __init__(self, points: int | ArrayLike = 256) -> None:
        if isinstance(points, Number):
            _require_count("points", points)
        self.points = int(points) if isinstance(points, Integral) else as_inputs(points, "points")
        if not isinstance(self.points, int) and not len(self.points):
            raise ValueError("points is empty.")

    def __repr__(self) -> str:
        count = self.points if isinstance(self.points, int) else f"<{len(self.points)} given>"
        return f"Inducing(points={count})"
