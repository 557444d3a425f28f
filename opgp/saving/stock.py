"""Declarations of GPyTorch's and torch's types."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType
from typing import Any

from gpytorch import constraints, kernels, likelihoods, means, priors
from gpytorch.likelihoods import noise_models
from torch import distributions, nn
from torch.nn.modules import activation, container, linear

from .encode import Own
from .registry import declare, members, state_of


def classes(module: ModuleType, *bases: type) -> list[type]:
    """The public subclasses of `bases` that `module` or one of its submodules defines."""
    return [
        kind
        for name, kind in inspect.getmembers(module, inspect.isclass)
        if name[0] != "_"
        and issubclass(kind, bases)
        and kind.__module__.startswith(module.__name__)
    ]


def children(module: Any) -> dict[str, Any]:
    return dict(module._modules)


def listed(name: str) -> Callable[[Any], list[Any]]:
    """A reader of the modules in the `ModuleList` of this name."""
    return lambda module: list(children(getattr(module, name)).values())


def _has(name: str) -> Callable[[Any], bool]:
    return lambda module: members(module).get(name) is not None


def _inherited(name: str) -> Callable[[Any], Any]:
    """A transformed distribution may leave an argument with the distribution that it transforms."""

    def read(law: Any) -> Any:
        state = state_of(law)
        if name in state or "base_dist" not in state:
            return None if name == "logits" and "probs" in state else state.get(name)
        return read(state["base_dist"])

    return read


_SHAPES = ("loc", "scale", "concentration", "rate", "probs", "logits")
_LAWS: dict[str, Any] = {name: _inherited(name) for name in _SHAPES}

for _module in activation, container, linear, kernels, means, likelihoods, noise_models:
    for _kind in classes(_module, nn.Module):
        if _kind is not kernels.MultiDeviceKernel:
            declare(_kind)

# torch's layers and containers

for _kind in nn.Linear, linear.NonDynamicallyQuantizableLinear, nn.Bilinear:
    declare(_kind, bias=_has("bias"))
declare(nn.MultiheadAttention, bias=_has("in_proj_bias"), add_bias_kv=_has("bias_k"))
declare(nn.Sequential, lambda modules: nn.Sequential(OrderedDict(modules)), modules=children)
declare(nn.ModuleDict, modules=children)
declare(nn.ModuleList, modules=lambda m: list(children(m).values()))
declare(nn.ParameterList, values=lambda m: [state_of(m)[str(i)] for i in range(m._size)])
declare(nn.ParameterDict, parameters=lambda m: [(key, state_of(m)[key]) for key in m._keys])

# Distributions and transforms, which serve as warps and within priors


def _declare_law(kind: type, build: Any = None, **readers: Any) -> None:
    name = f"distributions.{kind.__name__.lstrip('_')}"
    declare(kind, build, name=name, **_LAWS | readers)


_base, _tril = attrgetter("base_dist"), attrgetter("_unbroadcasted_scale_tril")
_BY_FACTOR: Any = {"scale_tril": _tril, "covariance_matrix": None, "precision_matrix": None}

for _kind in classes(distributions, distributions.Distribution, distributions.Transform):
    _declare_law(_kind, base_distribution=_base, base_transform=attrgetter("base_transform"))
_declare_law(distributions.AffineTransform, event_dim=attrgetter("_event_dim"))
_declare_law(distributions.CatTransform, tseq=attrgetter("transforms"))
_declare_law(distributions.StackTransform, tseq=attrgetter("transforms"))
_declare_law(distributions.Chi2, df=lambda law: 2 * law.concentration)
_declare_law(distributions.MultivariateNormal, **_BY_FACTOR)
_declare_law(
    distributions.Beta,
    concentration1=lambda law: law._dirichlet.concentration[..., 0],
    concentration0=lambda law: law._dirichlet.concentration[..., 1],
)
_declare_law(
    type(distributions.ExpTransform().inv),
    lambda of: (of or distributions.Transform()).inv,
    of=lambda inverse: inverse._inv,
)

# GPyTorch's constraints and priors

for _kind in classes(constraints, nn.Module):
    declare(
        _kind,
        free=("lower_bound",) * (_kind is constraints.Positive),
        settings={"raw_initial_value": "_initial_value"},
        initial_value=None,
    )
for _kind in classes(priors, nn.Module):
    declare(_kind, **_LAWS)
declare(priors.UniformPrior, a=attrgetter("low"), b=attrgetter("high"))
declare(priors.MultivariateNormalPrior, **_BY_FACTOR)
declare(
    priors.LKJCovariancePrior,
    n=attrgetter("correlation_prior.n"),
    eta=attrgetter("correlation_prior.eta"),
    sd_prior=attrgetter("sd_prior"),
)

# GPyTorch's kernels, means and likelihoods


def _arc(base_kernel: Any, delta_func: Any = None, **kwargs: Any) -> Any:
    """The constructor would reset the lengthscale of `base_kernel`."""
    kernel = kernels.ArcKernel(kernels.RBFKernel(), delta_func, **kwargs)
    kernel.base_kernel = base_kernel
    return kernel


def _own_delta(kernel: Any) -> Any:
    function = kernel.delta_func
    name = getattr(function, "name" if isinstance(function, Own) else "__name__", None)
    return None if name == "default_delta_func" else function


def _interpolation(base_kernel: Any, grid_size: Any, grid_bounds: Any) -> Any:
    return kernels.GridInterpolationKernel(base_kernel, grid_size, grid_bounds=grid_bounds)


_tasks = listed("covar_module_list")

declare(kernels.AdditiveKernel, kernels=listed("kernels"))
declare(kernels.ProductKernel, kernels=listed("kernels"))
declare(kernels.ArcKernel, _arc, delta_func=_own_delta)
declare(
    kernels.IndexKernel,
    num_tasks=lambda k: k.covar_factor.shape[-2],
    rank=lambda k: k.covar_factor.shape[-1],
)
declare(
    kernels.LCMKernel,
    base_kernels=lambda k: [term.data_covar_module for term in _tasks(k)],
    num_tasks=lambda k: _tasks(k)[0].num_tasks,
)
declare(kernels.SpectralDeltaKernel, num_deltas=lambda k: k.raw_Z.shape[-2])
declare(
    kernels.GridKernel,
    free=("full_grid",),
    grid=lambda k: [getattr(k, f"grid_{i}") for i in range(k.num_dims)],
)
declare(
    kernels.GridInterpolationKernel,
    _interpolation,
    free=("grid", "has_initialized_grid"),
    settings={"grid_is_dynamic": "grid_is_dynamic"},
    grid_size=attrgetter("grid_sizes"),
)
declare(kernels.RFFKernel, num_dims=None)
for _kind in means.LinearMean, means.LinearMeanGrad, means.LinearMeanGradGrad:
    declare(_kind, input_size=lambda m: m.weights.shape[-2], bias=_has("bias"))
declare(
    means.MultitaskMean,
    lambda base_means: means.MultitaskMean(base_means, len(base_means)),
    base_means=listed("base_means"),
)
declare(likelihoods.SoftmaxLikelihood, mixing_weights=_has("mixing_weights"))
declare(likelihoods.LikelihoodList, likelihoods=listed("likelihoods"))
declare(
    likelihoods.FixedNoiseGaussianLikelihood,
    noise=attrgetter("noise_covar.noise"),
    learn_additional_noise=_has("second_noise_covar"),
)
declare(noise_models.MultitaskHomoskedasticNoise, num_tasks=lambda m: m.raw_noise.shape[-1])
