"""Priors and posteriors."""

import copy
import math
from dataclasses import replace
from functools import partial
from typing import Any

import gpytorch
import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_tensor, with_precision
from .._utils.modules import snapshot
from ..data.observations import (
    NoiseSource,
    Observations,
    as_directions,
    as_noise_covariance,
    as_variances,
    concatenate,
)
from ..kernels import as_operator_kernel
from ..kernels.functional import covariance_at, extended, space_of
from ..kernels.means import MeanLike, as_mean
from ..linalg.matrices import mm, sandwich
from ..linalg.terms import common_dtype, tensors_of, total
from ..solvers import Inducing, Report, Solver
from ..solvers.methods import Conditioning, method
from ..solvers.problem import Problem, noise_matrix
from .latent import Latent, Readout, matching_points
from .paths import Paths
from .prediction import Prediction


class GaussianProcess(gpytorch.Module):
    """A process with values in H = R^d or C^d. Nothing is rescaled.

    Args:
        kernel: an operator-valued kernel, or any GPyTorch kernel.
        mean: None for zero; a constant, () or (d,); or a function or module that maps (n, p) to
            (n, d) or (n,).
        complex: makes it circular complex even though the kernel is real.

    It computes at the highest precision among the data and the parameters.
    """

    def __init__(self, kernel: Kernel, *, mean: MeanLike = None, complex: bool = False) -> None:
        super().__init__()
        self.kernel = as_operator_kernel(kernel)
        self.mean = as_mean(mean)
        self.complex = complex
        self.noise_modules = nn.ModuleList()  # those of the observations, so that they train too
        self._parts: tuple[Observations, ...] = ()
        self._solver: Solver | None = None
        self._linked = True
        self._cache: dict[str, Any] = {}

    @property
    def data(self) -> Observations | None:
        """Everything it was conditioned on."""
        if not self._parts:
            return None
        if any(tensor.requires_grad for part in self._parts for tensor in part.tensors):
            return concatenate(self._parts, ragged=self.kernel.ragged)
        if "data" not in self._cache:
            self._cache["data"] = concatenate(self._parts, ragged=self.kernel.ragged)
        return self._cache["data"]

    def condition(self, data: Observations, *, solver: Solver | None = None) -> "GaussianProcess":
        """The posterior: a new process that shares this one's parameters.

        Conditioning in steps equals conditioning at once. `solver` defaults to this process's.
        """
        posterior = self.given(data, solver=solver)
        with torch.no_grad():
            posterior.conditioning()  # so that errors come now
        return posterior

    def given(self, data: Observations, *, solver: Solver | None = None) -> "GaussianProcess":
        """`condition`, with the factorization put off until it is needed."""
        if not isinstance(data, Observations):
            raise TypeError(f"data must be an opgp.Observations(x, y), not {type(data).__name__}.")
        posterior = GaussianProcess(self.kernel, mean=self.mean, complex=self.complex)
        posterior._parts = (*self._parts, data) if len(data) else self._parts
        posterior._solver = solver or self._solver
        if (joined := posterior.data) is not None:
            posterior.noise_modules.extend(source.module for source in joined.sources)
        return posterior

    def log_prob(self, data: Observations, *, solver: Solver | None = None) -> Tensor:
        """The total log density of `data`, given what this process was conditioned on.

        It is differentiable in the parameters, the inputs, the targets and the noise.
        """
        if isinstance(data, Observations) and len(data) and not self._parts:
            return method(solver).log_prob(self.problem(data), solver)
        after, before = self.given(data, solver=solver), self.data
        if (joined := after.data) is None:
            return data.x.new_zeros(())
        assert before is not None
        density = partial(method(after._solver).log_prob, solver=after._solver)
        return density(self.problem(joined)) - density(self.problem(before))

    def problem(self, data: Observations) -> Problem:
        """`data` under the prior."""
        dtype = common_dtype([data.x, data.y, *self.parameters()]).to_real()
        return Problem(self.kernel, self.mean, data, dtype, self.complex)

    @property
    def report(self) -> Report | None:
        """Which solver conditioned it, and why. None for a prior."""
        with torch.no_grad():
            given = self.conditioning()
            return None if given is None else given.report

    def predict(
        self,
        x: ArrayLike,
        *,
        noisy: bool = False,
        noise: ArrayLike | None = None,
        noise_covariance: ArrayLike | None = None,
        directions: ArrayLike | None = None,
        at: ArrayLike | None = None,
    ) -> Prediction:
        """The law of f(x), or of <a, f(x)> for `directions` a of shape (m, d) or (m, q, d).

        x may come in batches, (..., m, p). What is given for each point then has those axes too.

        Args:
            noisy: adds the observations' `Covariance` module and noise kernel. Known noise
                belongs to the old points and is never reused.
            noise: known variances to add, as for `Observations`.
            noise_covariance: a known covariance on H to add, (d, d) or (m, d, d).
            at: for outputs that are functions, the positions at which to evaluate them.
        """
        frozen = self._frozen()
        given = self._conditioning(frozen)
        x, batch = self._as_new_points(x, given)
        sources = given.problem.data.sources if given is not None and noisy else ()
        if any(source.rows is not None for source in sources):
            raise ValueError(
                "noisy=True is ambiguous, as the observations have different noise. "
                "Pass the noise of the new points as noise= or noise_covariance=."
            )
        kernels = [frozen.kernel]
        kernels += [as_operator_kernel(m) for m, _ in sources if isinstance(m, Kernel)]
        latent = Latent(kernels, x, given)
        m, d = len(x), latent.d
        mean = frozen.mean.at(x, d)
        shape = (
            frozen.kernel.output_shape or (d,) if given is None else given.problem.data.output_shape
        )
        blocks = [
            noise_matrix(s, x.dtype, d)[None] for s in sources if not isinstance(s.module, Kernel)
        ]
        if at is not None:
            if (space := space_of(frozen.kernel)) is None:
                raise ValueError("at= needs a coupling on functions, such as kernels.Integral.")
            t = space.positions(at, "at")
            latent = Latent([extended(kernel, t) for kernel in kernels], x, given, len(t))
            blocks = [
                covariance_at(m, space, t, x.dtype)[None]
                for m, _ in sources
                if not isinstance(m, Kernel)
            ]
            mean, d, shape = mm(mean, space.synthesis(t).to(x).T), len(t), (len(t),)
        if noise_covariance is not None:
            blocks.append(
                as_noise_covariance(_rows(noise_covariance, batch, "noise_covariance", 2), m, d).to(
                    x.device
                )
            )
        blocks = [with_precision(part, x.dtype).clone() for part in blocks]

        if given is None:
            is_complex = self.complex or latent.is_complex
        else:
            is_complex = given.weights.is_complex()
        matrices = None
        if directions is not None:
            directions = _rows(directions, batch, "directions", 1)
            matrices, shape = as_directions(directions, m), tuple(directions.shape[1:-1])
            if matrices.shape[-1] != d:
                raise ValueError(f"directions have {matrices.shape[-1]} columns; H has {d}.")
            matrices = with_precision(matrices.to(x.device), x.dtype).conj().clone()
            shared = 0 < matrices.shape[1] < d and m and (matrices == matrices[:1]).all()
            if shared and not matrices.requires_grad:  # spares the covariance of all d outputs
                latent, mean = replace(latent, view=matrices[0]), mm(mean, matrices[0].T)
                blocks, matrices = [sandwich(matrices[0], part) for part in blocks], None
            else:
                blocks = [sandwich(matrices, part) for part in blocks]
        if noise is not None:
            every = x.new_ones(m, math.prod(shape), dtype=torch.bool)
            blocks.append(
                torch.diag_embed(
                    as_variances(_rows(noise, batch, "noise", len(shape)), every, shape).to(x.dtype)
                )
            )

        readout = Readout(
            latent, matrices, total(blocks) if blocks else None, batch if batch[1:] else None
        )
        return readout.predict(mean, x.dtype.to_complex() if is_complex else x.dtype, shape)

    def sample(
        self, x: ArrayLike, count: int = 1, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """(count, m, d): joint draws of f(x)."""
        return self.predict(x).sample(count, generator=generator)

    def sample_paths(
        self,
        count: int = 1,
        *,
        features: int | None = None,
        anchors: ArrayLike | None = None,
        generator: torch.Generator | None = None,
    ) -> Paths:
        """Draws as functions, which can be evaluated anywhere, again and again.

        They are exact for factored kernels. Otherwise the prior is approximated, and a posterior
        corrects each prior path exactly, by Matheron's rule.

        Args:
            features: the number of random frequencies for each stationary scalar kernel. The
                covariance is then off by about 1/√features of the prior variance.
            anchors: the points of an orthonormal expansion, to which the observed points are
                added. Draws are exact there, and too smooth far from them.
        """
        with torch.no_grad():
            frozen = self._frozen()
            given = self._conditioning(frozen)
        return Paths(
            frozen.kernel,
            frozen.mean,
            given,
            count,
            features=features,
            anchors=anchors,
            complex=self.complex,
            generator=generator,
        )

    def forward(self, x: ArrayLike) -> gpytorch.distributions.MultitaskMultivariateNormal:
        return self.predict(x).distribution

    def _as_new_points(
        self, x: ArrayLike, given: Conditioning | None
    ) -> tuple[Tensor, tuple[int, ...]]:
        """As rows, and the shape (..., m) that those came in."""
        points = self.kernel.encode(x, batched=True)
        points, batch = points.flatten(end_dim=-2).clone(), tuple(points.shape[:-1])
        if given is None:
            return points.to(common_dtype([points, *self.parameters()]).to_real()), batch
        return matching_points(points, given.problem.x, self.kernel), batch

    # A prediction works on a copy of the parameters. The factorization is kept for as long as
    # that copy and the data have the same values.

    def _frozen(self) -> "GaussianProcess":
        shell = GaussianProcess(self.kernel, mean=self.mean, complex=self.complex)
        shell.noise_modules = self.noise_modules
        return snapshot(shell, linked=self._linked and torch.is_grad_enabled())

    def snapshot(self) -> "GaussianProcess":
        """A copy that later training does not change. It reuses the factorization."""
        result = snapshot(self, linked=False)
        result._cache = {"factored": dict(self._cache.get("factored", {}))}
        return result

    def detach(self) -> "GaussianProcess":
        """This process, with predictions that carry no gradient to its parameters."""
        view = copy.copy(self)
        view._cache, view._linked = self._cache, False
        return view

    def _conditioning(self, frozen: "GaussianProcess") -> Conditioning | None:
        if (data := self.data) is None:
            return None
        pairs = zip(frozen.noise_modules, data.sources, strict=True)
        sources = tuple(NoiseSource(module, source.rows) for module, source in pairs)
        live = {
            k: v.clone() for k, v in vars(data).items() if isinstance(v, Tensor) and v.requires_grad
        }
        problem = frozen.problem(data.replace(sources=sources, **live))
        # The values at a few points betray changes that no parameter shows, as in a closure.
        x = problem.x[:3]
        kernels = [frozen.kernel, *(kernel for kernel, _ in problem.noise_kernels)]
        probes = [t for kernel in kernels for t in tensors_of(kernel.terms(x, x))]
        state = [*frozen.parameters(), *frozen.buffers(), *live.values(), *probes, frozen.mean(x)]
        if isinstance(self._solver, Inducing):
            state.append(torch.as_tensor(self._solver.points).clone())
        tracked = any(tensor.requires_grad for tensor in state)

        cache = self._cache.setdefault("factored", {})
        if not ("state" in cache and _equal(state, cache["state"])):
            cache.clear()
        elif not tracked:
            return replace(cache["given"], problem=problem)
        given = method(self._solver).of(problem, self._solver, cache.get("given"))
        cache.update(state=[tensor.detach() for tensor in state], given=given.detach())
        return given

    def conditioning(self) -> Conditioning | None:
        """The factored observations, at today's parameters."""
        return self._conditioning(self._frozen())

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> "GaussianProcess":
        self._parts, self._cache = tuple(part.convert(fn) for part in self._parts), {}
        return super()._apply(fn, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": {}}


def _rows(value: ArrayLike, batch: tuple[int, ...], name: str, axes: int) -> Tensor:
    """What is given for each point, with the batch flattened. More than `axes` axes mean that."""
    values = as_tensor(value, name)
    if len(batch) == 1 or values.ndim <= axes:
        return values
    if values.shape[: len(batch)] != batch:
        raise ValueError(
            f"{name} must start with the axes {batch} of x, not {tuple(values.shape)}."
        )
    return values.flatten(end_dim=len(batch) - 1)


def _equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        (a.dtype, a.device, a.shape) == (b.dtype, b.device, b.shape)
        and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )
