"""The posterior of an `ExactModel` behind BoTorch's model interface."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import FantasizeMixin
from botorch.models.model import Model as BaseModel
from botorch.posteriors import Posterior
from gpytorch.distributions import MultivariateNormal
from torch import Tensor, nn

from .._utils.arrays import require_finite, some
from .._utils.guards import guarded
from ..data.observations import Observations
from ..linalg.matrices import half_solve, semidefinite_root
from ..linalg.terms import total
from ..models.average import centred
from ..models.exact import ExactModel
from ..models.transforms import log_variances_at_median
from ..process.latent import Latent, matching_points
from ..solvers.problem import noise_at
from .fantasies import Fantasies, between, cells_of, joined
from .posterior import GaussianPosterior, exponential


def _mean_known_noise(data: Observations) -> Tensor:
    """(d, d). Variances are averaged over the values that bear on each output."""
    noise = data.x.new_zeros(data.d, data.d)
    if data.noise is not None:
        shares = data.observed.to(noise)
        if data.directions is None:
            sums, counts = (shares * data.noise).sum(0), shares.sum(0)
        else:
            shares = data.directions.square() * shares[..., None]
            sums, counts = (shares * data.noise[..., None]).sum((0, 1)), shares.sum((0, 1))
        noise = noise + (sums / counts).nan_to_num().diag()
    return noise if data.noise_covariance is None else noise + data.noise_covariance.mean(0)


@guarded
class Model(BaseModel, FantasizeMixin):
    """A BoTorch model with d correlated outputs, in the units of x and y.

    Its law is that of `model.predict`. Of an average, that is the Gaussian process with the
    mixture's mean and covariance, and fantasies condition that process.

    Args:
        model: a real `ExactModel`, as from `opgp.fit`. Later training does not reach this one.

    Attributes:
        noise: the covariance of the noise that a new observation has unless its variances are
            given, (d, d). It is the learned noise plus the mean of the known noise. Learned
            noise that varies with x is not in it, and is added at each point. Under
            transform="log" it is that of log y.

    Raises:
        TypeError: if `model` is not an `ExactModel`.
        ValueError: if it is complex, or its noise is a kernel or acts on only some rows.

    Examples:
        >>> import torch, opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import kernels
        >>> from opgp.botorch import Model
        >>> x = torch.linspace(0, 3, 6, dtype=torch.float64)
        >>> data = opgp.Observations(x, torch.stack([x.sin(), x.cos()], 1))
        >>> model = opgp.ExactModel(data, kernels.Separable(RBFKernel(), torch.eye(2)))
        >>> Model(model).posterior(torch.rand(5, 3, 1)).mean.shape
        torch.Size([5, 3, 2])
    """

    noise: Tensor
    variances: Tensor  # of the prior, for each output of the process
    weights: Tensor  # of the processes
    likelihood = None  # FantasizeMixin asks for it

    def __init__(self, model: ExactModel) -> None:
        super().__init__()
        if not isinstance(model, ExactModel):
            raise TypeError(
                f"model must be an ExactModel, as from opgp.fit, not {type(model).__name__}."
            )
        data = model.process.data
        assert data is not None
        if data.sites is not None or isinstance(model.transform, tuple):
            raise ValueError(
                "BoTorch needs Gaussian likelihoods, and one transform for all outputs."
            )
        with torch.no_grad():
            problem = model.prior.problem(data)
            is_partial = any(source.rows is not None for source in data.sources)
            if model.complex or problem.noise_kernels or is_partial:
                raise ValueError(
                    "BoTorch needs real outputs, with noise that is drawn anew for each row."
                )
            posteriors = model.posteriors
            for process in posteriors.processes:
                process.conditioning()
            self.processes: Any = nn.ModuleList(p.snapshot().detach() for p in posteriors.processes)
            self.weights = nn.Buffer(problem.x.new_tensor(posteriors.weights))
            self._factored: Any = None  # nothing here is trained, so the factorizations are kept
            variances = model.prior.predict(some(problem.x, 50)).variance
            self.variances = nn.Buffer(variances.mean(0).flatten())
            learned, known = self._learned_noise(problem.x[[0, 0]]), _mean_known_noise(data)
            self._varies = len(learned) > 1
            self.noise = nn.Buffer(known.to(variances) + (0 if self._varies else learned[0]))
        self.log = model.transform == "log"
        self.fantasies: Fantasies | None = None
        self._outputs = list(range(data.d))  # those of the process that this model shows
        # The number of rows over which known noise was averaged, or None if there is none.
        self._averaged = int(data.observed.sum()) / data.d if data.has_known_noise else None

    @property
    def num_outputs(self) -> int:
        """The number of outputs, d."""
        return len(self._outputs)

    @property
    def batch_shape(self) -> torch.Size:
        """The batch axes of any fantasies; empty if there are none."""
        return torch.Size() if self.fantasies is None else self.fantasies.y.shape[:-2]

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """All observed points, laid out as by `SingleTaskGP`.

        The shape is (*batch_shape, n, p) for one output, and (*batch_shape, d, n, p) for several.
        Rows without a value that is modelled, such as pasted copies, are left out.
        """
        x = self._data.x.detach().to(self.noise)
        x = x if self.fantasies is None else joined(x, self.fantasies.x)
        x = x.unsqueeze(-3).expand(*self.batch_shape, self.num_outputs, -1, -1)
        return (x.squeeze(-3),)

    @property
    def train_targets(self) -> Tensor:
        """The values at `train_inputs`, (*batch_shape, n) or (*batch_shape, d, n), with NaN gaps.

        They are in the units of y, and outliers are gaps. A model whose data have `directions`
        lacks this attribute.
        """
        data = self._data
        if data.directions is not None:
            raise AttributeError("train_targets")
        y = data.values.detach().to(self.noise)
        if (more := self.fantasies) is not None:
            table = y.new_full((*self.batch_shape, more.x.shape[-2] * data.d), torch.nan)
            table[..., more.cells] = more.y[..., 0]
            y = joined(y, table.unflatten(-1, (more.x.shape[-2], data.d)))
        y = y[..., self._outputs].mT.squeeze(-2)
        return y.exp() if self.log else y

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The joint law of the outputs at X, differentiable in X.

        Args:
            X: (..., m, p). Its batch axes broadcast with `batch_shape`.
            output_indices: the outputs to keep, by default all d.
            observation_noise: True adds the model's noise at X. Variances in the units of y²,
                which broadcast to (..., m, d), are added in its place.
            posterior_transform: applied to the result.

        Returns:
            A posterior with draws of shape (..., m, d). It is Gaussian, or log-normal under
            transform="log".

        Raises:
            ValueError: if X is not finite, a variance is negative, or a shape does not fit.
            IndexError: if there is no such output.
        """
        gaussian = self._gaussian(X, output_indices, observation_noise)
        result = exponential(gaussian) if self.log else gaussian
        return result if posterior_transform is None else posterior_transform(result, X=X)

    def forward(self, X: Tensor) -> MultivariateNormal:
        """The Gaussian law without noise. Under a transform, it is that of log y.

        Args:
            X: points, (..., m, p).

        Returns:
            A distribution with a mean of shape (..., m, d), or (..., m) for one output.
        """
        return self._gaussian(X, None, False).distribution

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **_: Any
    ) -> "Model":
        """A model that has also seen Y at X. This one does not change.

        It is meant for a few points. For real data, and for gaps, wrap `model.update` instead.

        Args:
            X: the points, (..., n, p).
            Y: the values, (..., n, d). The batch axes of all arguments and of this model broadcast.
            noise: variances in the units of y², which broadcast to (..., n, d). They are all the
                noise that Y has. By default it has the model's noise at X.
            **_: further options of BoTorch, which are ignored.

        Returns:
            The new model, whose `batch_shape` is that broadcast shape.

        Raises:
            ValueError: if Y is not finite, a variance is negative, or a shape does not fit.
        """
        n, x = X.shape[-2], X.to(self.noise)
        if Y.shape[-2:] != (n, self.num_outputs):
            raise ValueError(
                f"Y must end in the shape {(n, self.num_outputs)}, not {tuple(Y.shape)}."
            )
        y = Y.to(x).log() if self.log else Y.to(x)
        require_finite(y, "log Y" if self.log else "Y", "for gaps, use ExactModel.update")
        blocks = self._noise_blocks(noise, "noise", x, lambda: self._conditioned(x)[0])
        shapes = x.shape[:-2], y.shape[:-2], blocks.shape[:-3], self.batch_shape
        batch = torch.broadcast_shapes(*shapes)
        values = y.expand(*batch, -1, -1).flatten(-2)[..., None]
        new, result = Fantasies(x, values, _block_diagonal(blocks), self._cells(n)), self._copy()
        result.fantasies = new if self.fantasies is None else self.fantasies.then(new)
        if self._averaged is not None:  # the mean of known noise takes in the new rows
            result._averaged = self._averaged + n
            added = n * self.noise if noise is None else blocks.sum(-3)
            result.noise = (self._averaged * self.noise + added) / result._averaged
        return result

    def subset_output(self, idcs: list[int]) -> "Model":
        """A model of those outputs alone, in that order. It keeps what the others revealed.

        Args:
            idcs: the positions of the outputs to keep.

        Returns:
            A new model with `len(idcs)` outputs.

        Raises:
            ValueError: if `idcs` is empty.
            IndexError: if there is no such output.
        """
        kept, result = self._checked(idcs), self._copy()
        result._outputs = [self._outputs[i] for i in kept]
        result.noise = between(self.noise, kept, kept)
        return result

    # The law, on the modelled scale

    @property
    def _given(self) -> list[Any]:
        """The conditioning of each process."""
        if self._factored is None:
            with torch.no_grad():
                self._factored = [process.conditioning() for process in self.processes]
        return self._factored

    @property
    def _data(self) -> Observations:
        data = self._given[0].problem.data
        return data.take(data.observed.any(1))

    def _learned_noise(self, x: Tensor) -> Tensor:
        """Of all outputs at points (m, p): (m, d, d), or (1, d, d) if it does not vary."""
        d = len(self.variances)
        blocks = (
            weight * noise_at(source, x, d)
            for weight, given in zip(self.weights, self._given, strict=True)
            for source in given.problem.data.sources
        )
        return sum(blocks, x.new_zeros(1, d, d))

    def _latents(self, x: Tensor) -> tuple[list[Latent], list[Tensor]]:
        """Each process at points (m, p), and its mean there, (m, d)."""
        first, d = self._given[0].problem, len(self.variances)
        points = matching_points(x, first.x, first.kernel, "X")
        latents = [Latent([given.problem.kernel], points, given) for given in self._given]
        pairs = zip(self._given, latents, strict=True)
        return latents, [g.problem.mean.at(points, d) + part.mean()[..., 0] for g, part in pairs]

    def _checked(self, indices: Sequence[int]) -> list[int]:
        d = self.num_outputs
        if not len(indices):
            raise ValueError("Name at least one output.")
        if not all(-d <= i < d for i in indices):
            raise IndexError(f"The model has {d} outputs, so it has none at one of {indices}.")
        return [int(i) % d for i in indices]

    def _cells(self, m: int) -> list[int]:
        """Where this model's outputs lie at m points that follow those of the fantasies."""
        start = 0 if self.fantasies is None else self.fantasies.x.shape[-2]
        return cells_of(range(start, start + m), self._outputs, len(self.variances))

    def _law(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Of all outputs, before fantasies: the mean (..., md, 1) and covariance (..., md, md)."""
        batch, m, d = x.shape[:-2], x.shape[-2], len(self.variances)
        if not m:
            return x.new_zeros(*batch, 0, 1), x.new_zeros(*batch, 0, 0)
        require_finite(x, "X", "it must be finite")
        latents, means = self._latents(x.flatten(end_dim=-2))
        each = [latent.covariance(m).reshape(*batch, m * d, m * d) for latent in latents]
        if len(each) == 1:
            return means[0].reshape(*batch, m * d, 1), each[0]
        mean, apart = centred(self.weights, [part.reshape(*batch, m * d) for part in means])
        within = total(w * part for w, part in zip(self.weights, each, strict=True))
        return mean[..., None], within + apart @ apart.mT

    def _root(self, covariance: Tensor, cells: list[int]) -> Tensor:
        """Rounding is relative to the prior's variances, so any jitter is too."""
        prior = self.variances[[cell % len(self.variances) for cell in cells]]
        return semidefinite_root(covariance, covariance.diagonal(dim1=-2, dim2=-1).maximum(prior))

    def _fantasy_root(self, covariance: Tensor) -> Tensor:
        """A root of the covariance of the fantasies' values, given `_law` at their points."""
        assert self.fantasies is not None
        seen = self.fantasies.cells
        return self._root(between(covariance, seen, seen) + self.fantasies.noise, seen)

    def _conditioned(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Of this model's outputs: the mean (..., m, d) and the covariance (..., md, md)."""
        more, cells = self.fantasies, self._cells(x.shape[-2])
        before, joint = self._law(x if more is None else joined(more.x, x))
        mean, covariance = before[..., cells, :], between(joint, cells, cells)
        if more is not None:
            root = self._fantasy_root(joint)
            link = half_solve(root, between(joint, more.cells, cells))
            mean = mean + link.mT @ half_solve(root, more.y - before[..., more.cells, :])
            covariance = covariance - link.mT @ link
        return mean[..., 0].unflatten(-1, (x.shape[-2], self.num_outputs)), covariance

    def _noise_blocks(
        self, variances: Tensor | None, name: str, x: Tensor, mean: Callable[[], Tensor]
    ) -> Tensor:
        """The noise at each point of x, (..., m, d, d). `mean` gives the model's mean there."""
        m, d = x.shape[-2], self.num_outputs
        if variances is None:
            blocks = self.noise.unsqueeze(-3).expand(*self.noise.shape[:-2], m, d, d)
            if not self._varies:
                return blocks
            learned = self._learned_noise(x.flatten(end_dim=-2)).unflatten(0, x.shape[:-1])
            return blocks + between(learned, self._outputs, self._outputs)
        variances = torch.atleast_2d(variances.to(self.noise))
        if variances.shape[-2] not in (1, m) or variances.shape[-1] not in (1, d):
            raise ValueError(
                f"{name} of shape {tuple(variances.shape)} does not broadcast to (..., {m}, {d})."
            )
        if not ((variances >= 0) & variances.isfinite()).all():
            raise ValueError(f"{name} holds variances, which must be finite and not negative.")
        if self.log:
            variances = log_variances_at_median(variances, mean().exp())
        return variances.expand(*variances.shape[:-2], m, d).diag_embed()

    def _gaussian(
        self, X: Tensor, indices: list[int] | None, noise: bool | Tensor
    ) -> GaussianPosterior:
        x, m, d = X.to(self.noise), X.shape[-2], self.num_outputs
        mean, covariance = self._conditioned(x)
        if isinstance(noise, Tensor) or noise:
            given = noise if isinstance(noise, Tensor) else None
            blocks = self._noise_blocks(given, "observation_noise", x, lambda: mean)
            covariance = covariance + _block_diagonal(blocks)
        kept = list(range(d)) if indices is None else self._checked(indices)
        cells = cells_of(range(m), kept, d)
        root = self._root(between(covariance, cells, cells), [self._outputs[i] for i in kept] * m)
        return GaussianPosterior(mean[..., kept].to(X), root.to(X))

    # Models that derive from one another share their processes and their tensors, so each takes
    # its own copies before it is converted or loaded.

    def _copy(self) -> "Model":
        result = copy.copy(self)
        tables = {name: part for name, part in vars(self).items() if isinstance(part, dict | set)}
        result.__dict__.update({name: table.copy() for name, table in tables.items()})
        result._factored = self._given
        return result

    def _unshare(self) -> None:
        values = {id(p): nn.Parameter(p.detach().clone(), False) for p in self.parameters()}
        self.processes, self._factored = copy.deepcopy(self.processes, values), None
        for name, buffer in list(self.named_buffers(recurse=False)):
            setattr(self, name, buffer.clone())

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> "Model":
        self._unshare()
        self.fantasies = None if self.fantasies is None else self.fantasies.map(fn)
        return super()._apply(fn, *args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._unshare()
        super()._load_from_state_dict(*args, **kwargs)


def _block_diagonal(blocks: Tensor) -> Tensor:
    """From (..., m, d, d) to (..., md, md)."""
    return blocks.movedim(-3, -1).diag_embed(dim1=-4, dim2=-2).flatten(-4, -3).flatten(-2)
