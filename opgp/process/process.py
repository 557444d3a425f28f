"""Priors and posteriors."""

import copy
import math
from dataclasses import replace
from typing import Any

import gpytorch
import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_tensor, with_precision
from .._utils.guards import guarded
from .._utils.modules import snapshot, without_cycle
from ..data.observations import (
    NoiseSource,
    Observations,
    as_directions,
    as_noise_covariance,
    as_variances,
    concatenate,
)
from ..kernels import OperatorKernel, as_operator_kernel
from ..kernels.functional import covariance_at, extended, space_of
from ..kernels.means import Mean, MeanLike, as_mean
from ..linalg.matrices import mm, sandwich
from ..linalg.terms import common_dtype, total
from ..solvers import Report, Solver
from ..solvers.base import Conditioning
from ..solvers.choice import as_solver
from ..solvers.extended import extend, extendable
from ..solvers.problem import Problem, noise_at
from .binding import Binding, kept, state_of, values_of
from .latent import Latent, Readout, matching_points
from .paths import Paths
from .prediction import Prediction


@guarded
class GaussianProcess(gpytorch.Module):
    """A process with values in H = R^d or C^d. Nothing is rescaled.

    Args:
        kernel: an operator-valued kernel, or any GPyTorch kernel.
        mean: None for zero; a constant, () or (d,); or a function or module that maps (n, p) to
            (n, d) or (n,).
        complex: makes it circular complex even though the kernel is real.

    It computes at the highest precision among the data and the parameters.

    Examples:
        >>> import opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> prior = opgp.GaussianProcess(opgp.kernels.Separable(RBFKernel(), [[1, 0.5], [0.5, 1]]))
        >>> posterior = prior.condition(opgp.Observations([0.0], [[2.0, None]]))
        >>> posterior.predict([0.0]).mean.detach().numpy().round(3)
        array([[2., 1.]])
    """

    def __init__(self, kernel: Kernel, *, mean: MeanLike = None, complex: bool = False) -> None:
        super().__init__()
        without_cycle(self)
        self.kernel = as_operator_kernel(kernel)
        self.mean = as_mean(mean)
        self.complex = complex
        self.noise_modules = nn.ModuleList()  # those of the observations, so that they train too
        self._parts: tuple[Observations, ...] = ()
        self._solver = as_solver(None)
        self._detached = self._fixed = False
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
        """The posterior. Conditioning in steps equals conditioning at once.

        Args:
            data: the observations.
            solver: by default this process's, or else the cheapest exact one.

        Returns:
            A new process that shares this one's parameters.

        Raises:
            ValueError: if the data do not have the kernel's outputs, or the solver does not apply.
            MemoryError: if the solver cannot fit in memory.
            NotPositiveDefinite: if the covariance is singular even with jitter, or not positive.
        """
        posterior = self.given(data, solver=solver)
        with torch.no_grad():
            posterior.conditioning()  # so that errors come now
        return posterior

    def given(self, data: Observations, *, solver: Solver | None = None) -> "GaussianProcess":
        """`condition`, with the factorization put off until it is needed.

        Args:
            data: the observations.
            solver: by default this process's.

        Returns:
            A new process that shares this one's parameters.
        """
        if not isinstance(data, Observations):
            raise TypeError(f"data must be an opgp.Observations(x, y), not {type(data).__name__}.")
        posterior = GaussianProcess(self.kernel, mean=self.mean, complex=self.complex)
        posterior._parts = (*self._parts, data.following(self.kernel)) if len(data) else self._parts
        posterior._solver = self._solver if solver is None else as_solver(solver)
        if (joined := posterior.data) is not None:
            posterior.noise_modules.extend(source.module for source in joined.sources)
        posterior.continue_from(self)
        return posterior

    def continue_from(self, earlier: "GaussianProcess") -> None:
        """Offers it the factorization of a process whose observations are its own first rows.

        That is used only if the two priors still agree when this one is first solved.

        Args:
            earlier: that process.
        """
        bound = earlier._cache.get("binding") or earlier._cache.get("earlier")
        if bound is not None and extendable(bound.given) is not None:
            self._cache["earlier"] = bound

    def log_prob(self, data: Observations, *, solver: Solver | None = None) -> Tensor:
        """The total log density of `data`, given what this process was conditioned on.

        It is differentiable in the parameters, the inputs, the targets and the noise.

        Args:
            data: the observations.
            solver: by default this process's, or else the cheapest exact one.

        Returns:
            A scalar. It is not divided by the number of values.

        Raises:
            ValueError: if the data do not have the kernel's outputs, or the solver does not apply.
            MemoryError: if the solver cannot fit in memory.
        """
        if isinstance(data, Observations) and len(data) and not self._parts:
            return as_solver(solver).log_prob(self.problem(data))
        after, before = self.given(data, solver=solver), self.data
        if (joined := after.data) is None:
            return data.x.new_zeros(())
        assert before is not None
        density = after._solver.log_prob
        return density(self.problem(joined)) - density(self.problem(before))

    def problem(self, data: Observations) -> Problem:
        """What a solver is given.

        Args:
            data: the observations.

        Returns:
            Those under the prior, at the precision of the computation.
        """
        dtype = common_dtype([data.x, data.y, *self.parameters()]).to_real()
        kernel = self.mean.around(self.kernel)
        return Problem(kernel, self.mean, data.following(self.kernel), dtype, self.complex)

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
        noisy: bool | None = None,
        noise: ArrayLike | None = None,
        noise_covariance: ArrayLike | None = None,
        directions: ArrayLike | None = None,
        at: ArrayLike | None = None,
    ) -> Prediction:
        """The law of f(x). For x in batches, what is given for each point has those axes too.

        Args:
            x: m points, (m,) or (m, p), or batches of them, (..., m, p).
            noisy: predicts new observations, by adding the observations' noise modules.
                By default it is set if known noise is given here. The known noise of the
                data is never reused.
            noise: known variances to add: a number, (d,), (m,) or (m, d).
            noise_covariance: a known covariance on H to add, (d, d) or (m, d, d).
            directions: vectors a, (m, d) or (m, q, d), to predict ⟨a, f(x)⟩ in place of f(x).
            at: for outputs that are functions, the positions at which to evaluate them, (q,).

        Returns:
            A `Prediction` of (m, d) values; with `directions` or `at`, of (m,) or (m, q).

        Raises:
            ValueError: if x is not finite or has other columns than the data, if a shape does not
                match, or if `noisy` is true and the observations have different noise modules.
        """
        given = self.conditioning()
        x, batch = self._as_new_points(x, given)
        kernel, prior_mean = self._frozen_prior(given, x)
        sources = () if given is None else given.problem.data.sources
        if noisy is None and not (noise is None and noise_covariance is None):
            sources = tuple(source for source in sources if source.rows is None)
        elif not noisy:
            sources = ()
        if any(source.rows is not None for source in sources):
            raise ValueError(
                "noisy=True is ambiguous, as the observations have different noise. "
                "Pass the noise of the new points as noise= or noise_covariance=."
            )
        kernels = [kernel]
        kernels += [as_operator_kernel(m) for m, _ in sources if isinstance(m, Kernel)]
        latent = Latent(kernels, x, given)
        m, d = len(x), latent.d
        mean = prior_mean.at(x, d)
        shape = kernel.output_shape or (d,) if given is None else given.problem.data.output_shape
        blocks = [noise_at(s, x, d) for s in sources if not isinstance(s.module, Kernel)]
        if at is not None:
            if (space := space_of(kernel)) is None:
                raise ValueError("at= needs a coupling on functions, such as kernels.Integral.")
            t = space.positions(at, "at")
            latent = Latent([extended(part, t) for part in kernels], x, given, len(t))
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

    def observed(self, data: Observations) -> Prediction:
        """The law of new observations that are made as those were.

        Args:
            data: their points, directions and known noise. Their values are not used.

        Returns:
            A `Prediction` of their values.
        """
        noise, covariance = data.noise, data.noise_covariance
        for source in data.sources:  # `predict` adds those that act on all rows
            if source.rows is not None:
                blocks = (
                    GaussianProcess(source.module).predict(data.x)._covariance("point")
                    if isinstance(source.module, Kernel)
                    else noise_at(source, data.x, data.d)
                ).detach() * source.rows[:, None, None]
                covariance = blocks if covariance is None else covariance + blocks
        return self.predict(
            data.x,
            noise=0.0 if noise is None else noise.expand(len(data), -1),
            noise_covariance=None if covariance is None else covariance.expand(len(data), -1, -1),
            directions=data.directions,
        )

    def sample(
        self, x: ArrayLike, count: int = 1, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Joint draws of f(x).

        Args:
            x: m points, (m,) or (m, p).
            count: the number of draws.
            generator: the source of random numbers; by default torch's global one.

        Returns:
            The draws, (count, m, d).

        Raises:
            MemoryError: if the points are too many; `sample_paths` has no such limit.
        """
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
            count: the number of functions.
            features: the number of random frequencies for each stationary scalar kernel. The
                covariance is then off by about 1/√features of the prior variance.
            anchors: the points of an orthonormal expansion, to which the observed points are
                added. Draws are exact there, and too smooth far from them.
            generator: the source of random numbers; by default torch's global one.

        Returns:
            `Paths`, which map m points to (count, m, d) values.

        Raises:
            ValueError: if the kernel needs `features` or `anchors` and has neither, or if
                `features` does not serve it.
        """
        with torch.no_grad():
            given = self.conditioning()
            prior = self._frozen_prior(
                given, None if anchors is None else self.kernel.encode(anchors)
            )
        return Paths(
            *prior,
            given,
            count,
            features=features,
            anchors=anchors,
            complex=self.complex,
            generator=generator,
        )

    def forward(self, x: ArrayLike) -> gpytorch.distributions.MultitaskMultivariateNormal:
        """`predict(x).distribution`.

        Args:
            x: m points, (m,) or (m, p).

        Returns:
            The law of f(x) as GPyTorch's `MultitaskMultivariateNormal`.
        """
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

    def snapshot(self) -> "GaussianProcess":
        """A copy that later training does not change. It reuses the factorization.

        Returns:
            The copy, which carries no gradient to the parameters.
        """
        result = snapshot(self, linked=False)
        result._cache = {
            key: value for key, value in self._cache.items() if key in ("binding", "solved")
        }
        return result

    def detach(self) -> "GaussianProcess":
        """This process, with predictions that carry no gradient to its parameters.

        Returns:
            A view that shares the parameters and the factorization.
        """
        view = copy.copy(self)
        view._cache, view._detached = self._cache, True
        return view

    def fixed(self) -> "GaussianProcess":
        """`detach`, for modules that nothing will change. They are neither copied nor watched.

        Returns:
            A view that shares the parameters and the factorization.
        """
        view = self.detach()
        view._fixed = True
        return view

    @property
    def _linked(self) -> bool:
        return torch.is_grad_enabled() and not self._detached

    def _frozen_prior(
        self, given: Conditioning | None, x: Tensor | None
    ) -> tuple[OperatorKernel, Mean]:
        if given is not None:
            return given.problem.kernel, given.problem.mean
        if x is not None:  # a kernel that draws its weights when first called must do so now
            self.kernel.output_space(x.to(common_dtype([x, *self.parameters()]).to_real()))
        kernel, mean = snapshot(nn.ModuleList([self.kernel, self.mean]), linked=self._linked)
        return mean.around(kernel), mean  # type: ignore[operator,return-value]

    def _frozen(self, problem: Problem) -> Problem:
        """With copies of all that could change. Gradients pass through them unless detached."""
        data = problem.data
        modules = nn.ModuleList([self.kernel, self.mean, *self.noise_modules])
        kernel, mean, *noises = snapshot(modules, linked=self._linked)
        sources = tuple(map(NoiseSource, noises, (source.rows for source in data.sources)))
        live = {
            k: v.clone() for k, v in vars(data).items() if isinstance(v, Tensor) and v.requires_grad
        }
        data = data.replace(sources=sources, **live)
        return replace(problem, kernel=mean.around(kernel), mean=mean, data=data)  # type: ignore[arg-type,operator]

    def conditioning(self) -> Conditioning | None:
        """The solved observations, bound to a copy of today's prior. None for a prior.

        They are solved again only if something has changed. Where gradients are wanted, the
        factorization is attached to a new graph.

        Returns:
            What the solver's `condition` gives.
        """
        if (data := self.data) is None:
            return None
        if self._fixed and not any(tensor.requires_grad for tensor in data.tensors):
            if "solved" not in self._cache:
                with torch.inference_mode(False), torch.no_grad():
                    self._cache["solved"] = self._solver.condition(self.problem(data)).detach()
            return self._cache["solved"]
        problem, bound = self.problem(data), self._cache.get("binding")
        state = self._state(problem)
        if bound is None or not bound.holds_for(state):
            self._cache.pop("binding", None)  # frees its memory first
            bound = self._cache["binding"] = self.detach()._bind(problem, state)
        wanted = [*data.tensors, *(v for v in self._solver.state() if isinstance(v, Tensor))]
        if self._linked:
            wanted += [*self.parameters(), *self.buffers()]
        if torch.is_grad_enabled() and (bound.captures or any(t.requires_grad for t in wanted)):
            return self._solver.condition(self._frozen(problem), bound.given.whole)
        return bound.given

    def _state(self, problem: Problem) -> list[Any]:
        return [*state_of(self, problem), type(self._solver), *self._solver.state()]

    @torch.inference_mode(False)  # what is kept must serve later calls with gradients too
    def _bind(self, problem: Problem, state: list[Any]) -> Binding:
        with torch.no_grad():
            frozen, earlier = self._frozen(problem), self._cache.pop("earlier", None)
            given: Conditioning | None = None
            if earlier is not None and len(earlier.given.problem.data) < len(problem.data):
                old = replace(problem, data=earlier.given.problem.data)
                tracked = any(tensor.requires_grad for tensor in problem.data.tensors)
                if not tracked and earlier.holds_for(self._state(old)):
                    given = extend(earlier.given, frozen, self._solver)
            del earlier  # frees its memory first
            given = given or self._solver.condition(frozen).detach()
        with torch.enable_grad():
            few = replace(frozen, data=frozen.data.take(frozen.data.layout.rows[:1]))
            captures = any(isinstance(v, Tensor) and v.requires_grad for v in values_of(few))
        return Binding(kept(state), given, captures)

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
