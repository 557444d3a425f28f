"""Bad input is refused, with a message that names the argument."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel

import opgp
from opgp import GaussianProcess, Observations, kernels
from opgp.kernels.distances import Hilbert
from tests.catalogue import Delayed

X, Y = np.linspace(0, 1, 5), np.arange(10.0).reshape(5, 2)
KERNEL = kernels.Separable(MaternKernel(), np.eye(2))


def changed(array, value):
    array = array.copy()
    array.flat[3] = value
    return array


def posterior(**options):
    return GaussianProcess(KERNEL).condition(Observations(X, Y, noise=0.1), **options)


class Indefinite(kernels.OperatorKernel):
    def blocks(self, x1, x2):
        return (1 - 9 * (x1 - x2.T).square())[..., None, None]


class Flat(kernels.OperatorKernel):
    def blocks(self, x1, x2):
        return x1 @ x2.T


CASES = {
    r"y must have shape \(5,\) or \(5, d\).*transpose": lambda: opgp.fit(X, Y.T),
    r"x\[3\] is nan": lambda: opgp.fit(changed(X, np.nan), Y),
    r"x\[3\] is inf": lambda: posterior().predict(changed(X, np.inf)),
    r"y\[1, 1\] is infinite": lambda: opgp.fit(X, changed(Y, -np.inf)),
    "Nothing is observed: every": lambda: opgp.fit(X, Y * np.nan),
    "Nothing is observed: x and y have no rows": lambda: opgp.fit(X[:0], Y[:0]),
    r"Output \[1\] of y is never observed": lambda: opgp.fit(X, Y * [1, np.nan]),
    "y must hold numbers": lambda: opgp.fit(X, list("abcde")),
    "y has rows of different lengths": lambda: opgp.fit([0, 1], [[1, 2], [3]]),
    "x holds dates": lambda: opgp.Observations(np.arange(5).astype("datetime64[D]"), Y),
    "x is complex": lambda: opgp.fit(X * 1j, Y),
    "x varies too little": lambda: opgp.fit(X + 1.7e9, Y, dtype=torch.float32),
    "y cannot occur": lambda: opgp.fit([0, 0, 1], [1, 2, 3], excess_noise=False),
    "targets hold NaN": lambda: KERNEL.gram(X).inv_quad(torch.tensor(changed(Y, np.nan)).view(-1)),
    "y is needed": lambda: opgp.fit(X),
    "noise belongs inside": lambda: opgp.fit(Observations(X, Y), noise=1),
    "unexpected keyword": lambda: opgp.fit(X, Y, noises=1),
    "noise is -1.0 .* not negative": lambda: opgp.fit(X, Y, noise=changed(Y, -1)),
    "noise is nan": lambda: opgp.fit(X, Y, noise=changed(Y, np.nan)),
    "noise of shape .* ambiguous": lambda: Observations(X[:2], Y[:2], noise=[1, 2]),
    "noise of shape .* does not broadcast": lambda: Observations(X, Y, noise=[1, 2, 3]),
    "noise_covariance must have shape": lambda: Observations(X, Y, noise_covariance=np.eye(3)),
    "noise_covariance is not positive": lambda: Observations(X, Y, noise_covariance=-np.eye(2)),
    r"directions must have shape \(5, 2, 'd'\)": lambda: Observations(X, Y, directions=Y),
    "coupling is not Hermitian": lambda: kernels.Separable(MaternKernel(), [[1, 1j], [1j, 1]]),
    "coupling is not positive": lambda: kernels.Separable(MaternKernel(), [[1e-20, 1], [1, 1]]),
    "coupling must have shape": lambda: kernels.Separable(MaternKernel(), [1, 2]),
    "base_kernel must be a scalar": lambda: kernels.Separable(KERNEL, np.eye(2)),
    "factor must be one number ≥ 0": lambda: -1.0 * KERNEL,
    "give a scalar kernel a coupling": lambda: KERNEL + MaternKernel(),
    r"\[2, 3\] outputs cannot be added": lambda: (KERNEL + Delayed(3)).gram(X),
    "Flat.blocks must return shape": lambda: Flat().gram(X),
    "must define blocks": lambda: kernels.OperatorKernel().gram(X),
    r"v must map \(n, p\) to \(n, r, d\)": lambda: kernels.Factored(torch.sin).gram(X),
    "rank <= d": lambda: opgp.Covariance(2, rank=3),
    "kernel has 3 outputs, but the data have 2": lambda: opgp.fit(X, Y, kernel=Delayed(3)),
    "kernel has 3 outputs, but y has 2": lambda: GaussianProcess(Delayed(3)).log_prob(
        Observations(X, Y)
    ),
    "ard_num_dims=3": lambda: opgp.fit(X, Y, kernel=MaternKernel(ard_num_dims=3)),
    "x has 2 columns, but the data have 1": lambda: posterior().predict(Y),
    "new x and y have 2 input columns": lambda: posterior().condition(Observations(Y, Y)),
    "complex=True": lambda: GaussianProcess(KERNEL).log_prob(Observations(X, 1j * Y)),
    "mean gave shape": lambda: GaussianProcess(KERNEL, mean=[1, 2, 3]).predict(X),
    r"needs positive y, but y\[0, 0\] is 0": lambda: opgp.fit(X, Y, transform="log"),
    "transform must be": lambda: opgp.fit(X, Y, transform="sqrt"),
    "solver must be": lambda: posterior(solver="dense"),
    r"solver=Woodbury\(\) does not apply": lambda: posterior(solver=opgp.solvers.Woodbury()),
    "level must lie": lambda: posterior().predict(X).interval(95),
    "update needs noise=": lambda: opgp.ExactModel(Observations(X, Y, noise=1), KERNEL).update(
        X, Y
    ),
    "kernel is Hermitian and positive": lambda: GaussianProcess(Indefinite()).log_prob(
        Observations(X, X)
    ),
}


@pytest.mark.parametrize("message", CASES)
def test_the_message_names_the_cause(message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        CASES[message]()


@pytest.mark.parametrize(
    ("n", "d", "options", "message"),
    [
        (1_000_000, 2, {}, "GB.*solver=opgp.solvers.Inducing"),
        (3000, 300, {"solver": opgp.solvers.Dense()}, "GB.*Pass solver=None"),
        (5000, 100, {"noise": np.linspace(1, 2, 5000)}, "GB.*noise differs from point to point"),
        (1_000_000, 2, {"kernel": Delayed(2)}, "GB.*not a sum of separable"),
    ],
)
def test_a_problem_beyond_memory_is_refused(n, d, options, message):
    with pytest.raises(MemoryError, match=message):
        opgp.fit(torch.rand(n, 2), torch.randn(n, d), **options)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (opgp.kernels.Sum, "at least one kernel"),
        (lambda: opgp.kernels.Isotropic(0), "d must be at least 1"),
        (lambda: opgp.kernels.Grouped([0, 1], [1.0, 2.0, 3.0]), "variances must have shape"),
        (lambda: opgp.kernels.Fading([0, 0], [1, 1])(torch.ones(2, 1)).to_dense(), "1 columns"),
        (lambda: opgp.kernels.DistanceKernel(Hilbert(), [1.0, 2.0]), "batch of one point"),
        (
            lambda: opgp.kernels.DistanceKernel(Hilbert(), [1.0])(torch.ones(1, 2)).to_dense(),
            "but origin 1",
        ),
        (lambda: opgp.kernels.SpectralMixture(2, 0), "components must be at least 1"),
        (lambda: opgp.dilation.kaczmarz(RBFKernel(), [0.0], [1.0], sweeps=-1), "sweeps must not"),
        (
            lambda: opgp.stats.crps(
                opgp.GaussianProcess(RBFKernel()).predict([0.0]), [[1.0]], weights=[1.0]
            ),
            "a prediction has none",
        ),
    ],
)
def test_counts_and_options_without_meaning_are_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
