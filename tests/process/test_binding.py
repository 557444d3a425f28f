"""A posterior follows its prior, a prediction follows nothing, and ambient modes change neither."""

import gc
import weakref
from operator import setitem
from types import SimpleNamespace

import pytest
import torch
from gpytorch import kernels as stock

import opgp
from opgp import kernels
from tests.catalogue import normal, points
from tests.reference import assert_close

X = torch.linspace(0, 4, 30, dtype=torch.float64)


class Stretch(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.table = 1.0, {"factor": 1.0}

    def forward(self, x):
        return x + (self.factor * self.table["factor"] - 1) * (x - 2).clamp_min(0)


class Windowed(kernels.OperatorKernel):
    """Only its blocks show what it reads."""

    def __init__(self, stretch):
        super().__init__()
        self.read = lambda x: stretch(x)

    def blocks(self, x1, x2):
        return torch.exp(-((self.read(x1) - self.read(x2).T) ** 2))[..., None, None]


def assert_follows(prior, data, change):
    posterior = prior.condition(data)
    before = posterior.predict(X).mean
    change()
    after, fresh = posterior.predict(X), prior.condition(data).predict(X)
    assert (fresh.mean - before).abs().max() > 1e-3
    assert_close(after.mean, fresh.mean)
    assert_close(after.variance, fresh.variance)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("where", ["attribute", "dictionary"])
@pytest.mark.parametrize("part", ["warp", "blocks", "mean"])
def test_a_change_that_the_first_points_do_not_show(part, where, gradients):
    stretch, plain = Stretch(), kernels.Separable(stock.MaternKernel(), [[1.0]])
    kernel = {"warp": plain.warp(stretch), "blocks": Windowed(stretch), "mean": plain}[part]
    prior = opgp.GaussianProcess(kernel, mean=stretch if part == "mean" else None)
    target = vars(stretch) if where == "attribute" else stretch.table
    with torch.set_grad_enabled(gradients):
        data = opgp.Observations(X, normal(30), noise=0.01)
        assert_follows(prior, data, lambda: target.update(factor=3.0))


def test_a_change_of_smoothness_behind_replicates():
    base, x = stock.MaternKernel(2.5), torch.cat([X[:1].repeat(3), X[1:]])
    data = opgp.Observations(x, normal(32), noise=0.01)
    assert_follows(opgp.GaussianProcess(base), data, lambda: setattr(base, "nu", 0.5))


def test_an_unchanged_posterior_is_neither_copied_nor_solved_again():
    model = opgp.fit(X, X.sin() + 0.1 * normal(30), kernel=stock.MaternKernel())
    with torch.no_grad():
        first = model.process.conditioning()
        model.predict(X).variance  # noqa: B018
        assert model.process.conditioning() is first


def test_random_features_stay_the_same():
    prior = opgp.GaussianProcess(stock.RFFKernel(20).double())
    assert_close(prior.predict(X).covariance, prior.predict(X).covariance)
    data = opgp.Observations(X, X.sin(), noise=0.01)
    posterior = opgp.GaussianProcess(kernel := stock.RFFKernel(20).double()).condition(data)
    found, gram = posterior.predict(X).mean, kernel(X).to_dense()
    assert_close(found, gram @ torch.linalg.solve(gram + 0.01 * torch.eye(30).double(), X.sin()))
    unused = stock.RFFKernel(20).double()
    assert opgp.dilation.is_below(unused, unused, X)
    first, second = (opgp.fit(X, X.sin(), kernel=stock.RFFKernel(20), noise=0.01) for _ in "ab")
    assert_close(first.predict(X).mean, second.predict(X).mean)


@pytest.mark.parametrize("transform", [None, "log"])
def test_editing_a_result_changes_no_other(transform):
    model = opgp.fit(X, (X.sin() + 0.1 * normal(30)).exp(), transform=transform)
    law = model.predict(X[:3])
    before = torch.stack(law.interval())
    for name in "mean", "median", "variance", "stddev", "covariance", "point_covariance":
        getattr(law, name).numpy()[:] = 99
    if transform is None:
        law.distribution.mean.numpy()[:] = 99
    assert torch.equal(torch.stack(law.interval()), before)


def test_known_noise_means_the_same_for_a_model_and_its_process():
    model = opgp.fit(x := points(30), (4 * x).sin() + 0.3 * normal(30, 2), average=False)
    plain, learned = model.predict(x).variance, model.likelihood.covariance.matrix.diagonal()
    for given in {"noise": 0.01}, {"noise_covariance": 0.01 * torch.eye(2).double()}:
        for predict in model.predict, model.process.predict:
            assert_close(predict(x, **given).variance, plain + learned + 0.01)
            assert_close(predict(x, noisy=False, **given).variance, plain + 0.01)


def test_autocast_and_coarse_products_change_nothing():
    x, y = points(200).float(), normal(200, 2).float() / 10
    y, new = (4 * x).sin() + y, x[:50].clone().requires_grad_()

    def results():
        model = opgp.fit(x, y, kernel=stock.MaternKernel(), dtype=torch.float32)
        law, seeded = model.predict(new), torch.Generator().manual_seed(0)
        paths = model.process.sample_paths(2, features=20, generator=seeded)
        ridge = opgp.ridge(model.kernel, model.data)
        with torch.no_grad():
            gram = model.kernel.gram(x).add_noise(torch.eye(2))
            products = gram @ y.flatten(), gram.solve(y.flatten())
        found = law.mean, law.variance, law.sample(generator=seeded), model.loo().mean, paths(new)
        return *found, model.log_prob(), ridge.predict(new), *products

    expected = results()
    with torch.autocast("cpu"):
        found = results()
    torch.set_float32_matmul_precision("medium")
    try:
        found += results()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    for actual, wanted in zip(found, 2 * expected, strict=True):
        assert torch.equal(actual, wanted)


def test_compiled_code_may_predict_and_transforms_are_named():
    model = opgp.fit(X, X.sin() + 0.1 * normal(30), kernel=stock.MaternKernel())

    def upper(x):
        law = model.predict(2 * x)
        return law.mean + law.stddev

    x = X[:4].clone().requires_grad_()
    found, expected = torch.compile(upper, backend="eager")(x), upper(x)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(value.sum(), x)[0] for value in (found, expected)))
    for transform in torch.func.vmap, torch.func.jacrev:
        with pytest.raises(NotImplementedError, match="does not support vmap, jacrev"):
            transform(upper)(x[:, None])
    assert_close(
        torch.autograd.functional.jacobian(upper, x).sum(0), *torch.autograd.grad(upper(x).sum(), x)
    )


def test_an_updated_model_frees_the_last_at_once():
    model = opgp.fit(X, X.sin() + 0.1 * normal(30), kernel=stock.MaternKernel())
    model = model.update([0.5], [0.5])
    gc.disable()
    try:
        model.predict(X).variance  # noqa: B018
        with torch.no_grad():
            held = [model, model.process, model.process.conditioning().inverse.factorization]
        held, model = list(map(weakref.ref, held)), model.update([1.5], [1.0])
        assert [reference() for reference in held] == [None] * 3
    finally:
        gc.enable()


def test_an_update_past_memory_is_refused_at_once():
    model = opgp.fit(x := points(30), normal(30, 2), kernel=stock.MaternKernel())
    with pytest.raises(MemoryError, match="Inducing"):
        model.update(points(400_000), normal(400_000, 2))
    assert model.predict(x).mean.shape == (30, 2)


def test_the_advice_for_a_huge_covariance_works():
    model = opgp.fit(points(30), normal(30, 2), kernel=stock.MaternKernel())
    law = model.predict(x := points(200_000))
    for attempt in lambda: law.covariance, law.sample:
        with pytest.raises(MemoryError, match=r"sample_paths\(count, features="):
            attempt()
    assert model.process.sample_paths(1, features=50)(x).shape == (1, 200_000, 2)
    assert law.point_covariance.shape == (200_000, 2, 2)


class Folded(torch.nn.Module):
    """It acts only beyond the data."""

    def __init__(self):
        super().__init__()
        self.settings = SimpleNamespace(bands=[(20.0, 30.0)])

    def forward(self, x):
        ((low, high),) = self.settings.bands
        return torch.where((x > low) & (x < high), x - 10, x)


@torch.no_grad()
def test_a_change_that_no_observed_point_shows():
    kernel = kernels.Separable(stock.RBFKernel(), [[1.0]]).warp(fold := Folded())
    posterior = opgp.GaussianProcess(kernel).condition(opgp.Observations(X, X.sin(), noise=1e-4))
    assert posterior.predict([12.0]).mean.abs() < 1e-6
    fold.settings.bands[0] = 11.0, 30.0
    assert_close(posterior.predict([12.0]).mean, posterior.predict([2.0]).mean)


@torch.no_grad()
@pytest.mark.parametrize("segment", range(5))
def test_a_change_in_one_block_of_the_matrix(segment):
    lengths = [1.0] * 5

    class Segments(kernels.OperatorKernel):
        def blocks(self, x1, x2):
            a, b = ((x[:, 0] * 1.2).long() for x in (x1, x2))
            squares = ((x1 - x2.T) / x1.new_tensor(lengths)[a, None]).square()
            return ((a[:, None] == b) * (-squares).exp())[..., None, None]

    data = opgp.Observations(X, normal(30), noise=0.01)
    assert_follows(opgp.GaussianProcess(Segments()), data, lambda: setitem(lengths, segment, 0.1))


def test_autocast_leaves_a_likelihood_alone():
    kernel = kernels.Separable(stock.RBFKernel(), opgp.Covariance(2))
    model = opgp.ExactModel(opgp.Observations(x := points(9).float(), torch.randn(9, 2)), kernel)
    expected = model.eval().likelihood(model(x)).variance
    with torch.autocast("cpu"):
        assert torch.equal(model.likelihood(model(x)).variance, expected)
