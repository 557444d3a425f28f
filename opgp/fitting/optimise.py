"""Maximising the marginal likelihood."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from ..solvers import NotConverged, NotPositiveDefinite
from .charts import Coordinates
from .parameters import Parameters

_WINDOW = 3  # iterations over which progress is judged


class Outcome(NamedTuple):
    evidence: float  # the log marginal likelihood
    steps: int
    converged: bool

    def after(self, earlier: "Outcome") -> "Outcome":
        """With the steps of an earlier run counted too."""
        return self._replace(steps=earlier.steps + self.steps)


def optimise(
    parameters: Parameters, tolerance: float, max_steps: int, on_step: Callable[[], object]
) -> Outcome:
    """L-BFGS-B in rounds, each in charts fitted to where the last one ended.

    It has converged when three iterations gain less than `tolerance`, in nats.
    """
    if not parameters.raw:
        with torch.no_grad():
            return Outcome(parameters.model.log_prob().item(), 0, True)
    steps, length = 0, 12
    with _scipy_threads().limit(limits=1):
        while True:
            search = _Round(parameters, tolerance, on_step)
            converged = search.run(length, max_steps - steps)
            steps, length = steps + search.steps, 2 * length
            if converged or steps >= max_steps:
                return Outcome(search.evidence, steps, converged)


@cache
def _scipy_threads() -> ThreadpoolController:
    """SciPy's BLAS threads, which would spin on the cores that torch needs."""
    import scipy.optimize  # noqa: F401 (it loads that BLAS, and is too slow for `import opgp`)

    return ThreadpoolController().select(prefix="libscipy_openblas")


class _OutOfSteps(Exception):
    pass


class _Round:
    def __init__(
        self, parameters: Parameters, tolerance: float, on_step: Callable[[], object]
    ) -> None:
        self.parameters, self.tolerance, self.on_step = parameters, tolerance, on_step
        self.coordinates = Coordinates(parameters)
        self.limit = self.coordinates.limit.double().cpu().numpy()
        self.best, self.best_at, self.evidence = np.inf, np.zeros_like(self.limit), -np.inf
        self.history: list[float] = []
        self.steps = 0

    def run(self, length: int, budget: int) -> bool:
        """About `length` steps, and never more than `budget`. Returns whether it converged."""
        from scipy.optimize import Bounds, minimize

        try:
            result = minimize(
                self._objective,
                self.best_at,
                args=(budget,),
                jac=True,
                method="L-BFGS-B",
                bounds=Bounds(-self.limit, self.limit),
                callback=self._stop_if_flat,
                options={"maxfun": length, "maxcor": 30, "maxls": 10, "ftol": 0, "gtol": 1e-5},
            )
        except _OutOfSteps:
            return False
        finally:
            self._place(torch.from_numpy(self.best_at))
        inside = bool((np.abs(self.best_at) < 0.999 * self.limit).all())
        stuck = result.status != 1 and self.history[0] - self.best < self.tolerance
        return stuck or (inside and (self._is_flat() or result.status == 0))

    def _is_flat(self) -> bool:
        history = self.history
        return len(history) > _WINDOW and history[-1 - _WINDOW] - history[-1] < self.tolerance

    def _stop_if_flat(self, intermediate_result: Any) -> None:
        self.history.append(intermediate_result.fun)
        if self._is_flat():
            raise StopIteration

    def _place(self, u: torch.Tensor) -> list[torch.Tensor]:
        values = self.coordinates(u.to(self.coordinates.limit))
        for raw, value in zip(self.parameters.raw, values, strict=True):
            raw.data.copy_(value.detach())
        return values

    @torch.enable_grad()
    def _objective(self, at: np.ndarray, budget: int) -> tuple[float, np.ndarray]:
        if self.steps >= budget:
            raise _OutOfSteps
        self.steps += 1
        self.on_step()
        u = torch.tensor(at, requires_grad=True, device="cpu")
        values = self._place(u)
        try:
            evidence = self.parameters.model.log_prob()
            loss = -evidence - self.parameters.log_prior()
            pulls = torch.autograd.grad(loss, self.parameters.raw, materialize_grads=True)
            (gradient,) = torch.autograd.grad(values, u, pulls)
            if not (loss.isfinite() and gradient.isfinite().all()):
                raise NotPositiveDefinite(
                    "The density or its gradient is not finite; check the kernel."
                )
        except (NotPositiveDefinite, NotConverged):
            if not self.history:
                raise
            return self.history[0] + 1e3, np.zeros_like(at)  # the line search steps back
        if loss.item() < self.best:
            self.best, self.best_at, self.evidence = loss.item(), at.copy(), evidence.item()
        if not self.history:
            self.history.append(self.best)
        return loss.item(), gradient.numpy()
