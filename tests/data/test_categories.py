"""Categorical columns, against a dense reference that compares the levels' names."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from matplotlib import pyplot
from sklearn.model_selection import cross_val_score

import opgp
from opgp import kernels, plot, solvers
from opgp.sklearn import GaussianProcessRegressor, RidgeRegressor
from tests.reference import Dense, assert_close, assert_same_gradients, kron, matern

RNG = np.random.default_rng(0)
SITES, SHIFTS = np.array(["north", "east", "süd", "west"]), np.array([0.0, 2.0, -1.0, 1.0])
WHICH = RNG.integers(4, size=40)
PLAIN = pd.DataFrame(
    {"site": SITES[WHICH], "t": RNG.uniform(0, 600, 40), "batch": RNG.integers(3, size=40)}
)
X = PLAIN.astype({"site": "category", "batch": "category"})
Y = np.sin(PLAIN["t"].to_numpy() / 100) + SHIFTS[WHICH] + RNG.normal(0, 0.1, 40)
NEW = pd.DataFrame(
    {"site": ["east", "moon", "mars", "moon"], "t": [300.0] * 4, "batch": [1, 1, 1, 9]}
)


def fit(x=X, y=Y, kernel=None, **options):
    return opgp.fit(x, y, kernel=kernel or MaternKernel(), **options)


def assert_same_law(found, expected, tolerance=0):
    assert_close(found.mean, expected.mean, tolerance)
    assert_close(found.covariance, expected.covariance, tolerance)


@pytest.fixture(scope="module")
def model():
    return fit()


@pytest.mark.parametrize("ard", [None, 3])
@pytest.mark.parametrize("complex", [False, True], ids=["real", "complex"])
def test_the_law_and_its_gradients_match_the_reference(ard, complex):
    y = torch.tensor(np.column_stack([Y, Y**2 + 1j * Y if complex else Y**2]))
    y[:5, 0] = torch.nan
    model = fit(
        y=y, kernel=MaternKernel(1.5, ard_num_dims=ard), average=False, likelihood="gaussian"
    )
    kernel, table = model.kernel.base_kernel, pd.concat([PLAIN, NEW])
    lengths = kernel.lengthscale[0]
    time, levels = (lengths[1], lengths[[0, 2]]) if ard else (lengths, kernel.level_lengthscale)

    def gram(rows, columns):
        a, b = table.iloc[rows], table.iloc[columns]
        product = matern(*(torch.tensor(part[["t"]].to_numpy()) for part in (a, b)), time, 1.5)
        offsets = 0
        for i, name in enumerate(["site", "batch"]):
            same = torch.tensor([[u == v for v in b[name]] for u in a[name]])
            product = product * (levels[i] ** 2 + same) / (levels[i] ** 2 + 1)
            offsets = offsets + kernel.offset_variance[i] * same
        return kron(product + offsets, model.kernel.coupling.matrix)

    dense = Dense(
        gram,
        np.arange(40),
        y,
        mean=lambda rows: model.mean.constant.expand(len(rows), -1),
        noise_covariance=model.likelihood.covariance.matrix,
    )
    mean, covariance = dense.predict(np.arange(40, 44))
    law = model.predict(NEW)
    assert_close(law.mean, mean, 1e-6)
    assert_close(law.covariance, covariance, 1e-6)
    assert_close(law.variance.flatten(), covariance.view(8, 8).diagonal().real, 1e-6)
    assert_close(model.log_prob(), dense.log_prob(), 1e-6)
    assert_same_gradients(model.log_prob(), dense.log_prob(), list(kernel.parameters()), 1e-4)


def test_the_default_search_learns_the_levels_and_doubts_new_ones():
    law = opgp.fit(X, Y).predict(NEW)
    assert abs(law.mean[0] - np.sin(3) - 2) < 0.15
    assert law.stddev[0] < 0.15 and 0.6 < law.stddev[1] < 2.5
    assert_close(law.mean[1], law.mean[2], 1e-12)
    assert law.covariance[1, 2] < 0.5 * law.covariance[1, 3]  # two new sites, and one twice


@pytest.mark.parametrize(
    "table",
    [
        X.assign(site=X["site"].cat.set_categories(["unused", *SITES[::-1]], ordered=True)),
        X.assign(batch=PLAIN["batch"].astype(float).astype("category")),
        pl.from_pandas(PLAIN.astype({"batch": str})).cast(
            {"site": pl.Enum(["unused", *SITES]), "batch": pl.Categorical}
        ),
        pl.from_pandas(PLAIN.astype({"batch": str}))
        .cast({"site": pl.Categorical, "batch": pl.Categorical})
        .to_pandas(use_pyarrow_extension_array=True),
    ],
)
def test_order_codes_and_unused_levels_change_nothing(model, table):
    assert_same_law(fit(table).predict(NEW), model.predict(NEW))
    assert_same_law(model.predict(table[:5]), model.predict(PLAIN[:5]))


def test_names_and_units_change_nothing(model):
    def changed(table):
        return table.assign(site=[name[::-1] for name in table["site"]], t=table["t"] * 1e6)

    other = fit(changed(X).astype({"site": "category"}))
    assert_same_law(other.predict(changed(NEW)), model.predict(NEW), 1e-5)


@pytest.mark.parametrize("spelling", ["East", " east", "east.", "\uff45ast"])
def test_levels_that_look_alike_stay_apart_with_a_warning(model, spelling):
    with pytest.warns(UserWarning, match=f"'east' and '{spelling}'"):
        assert_same_law(model.predict(NEW[:1].assign(site=spelling)), model.predict(NEW[1:2]))
    with pytest.warns(UserWarning, match="'site' of x has the levels"):
        other = fit(X.assign(site=X["site"].cat.rename_categories({"west": spelling})))
    assert_close(other.log_prob(), model.log_prob(), 0)


def test_unicode_forms_of_an_accent_are_one_level(model):
    assert_same_law(*(model.predict(NEW.assign(site=name)) for name in ("süd", "su\u0308d")))


def test_update_and_saving_keep_new_levels(model, tmp_path):
    larger = model.update(NEW[2:3], [5.0]).update(NEW[1:2], [-3.0])
    assert larger.schema.inputs[0].levels[4:] == ("mars", "moon")
    assert len(model.schema.inputs[0].levels) == 4
    assert_close(larger.predict(NEW[1:3]).mean, torch.tensor([-3.0, 5.0]), 0.05)
    larger.save(tmp_path / "model.opgp")
    loaded = opgp.load(tmp_path / "model.opgp")
    assert_same_law(loaded.predict(NEW[::-1]), larger.predict(NEW[::-1]), 1e-12)
    assert "site (6 levels), t, batch (3 levels)" in str(loaded)


def season():
    return stock.PeriodicKernel(active_dims=[1])


@pytest.mark.parametrize(
    ("make", "seen"),
    [
        (lambda: ScaleKernel(stock.RQKernel(ard_num_dims=3)), [[0, 2]]),
        (lambda: stock.LinearKernel() + RBFKernel(active_dims=[1]), [[0, 2]]),
        (lambda: season() + ScaleKernel(RBFKernel(active_dims=[1, 0])), [[1]]),
        (lambda: stock.LCMKernel([RBFKernel(), RBFKernel(active_dims=[2])], 2), [[0, 2], [0]]),
        (lambda: 2 * kernels.Separable(RBFKernel(), opgp.Covariance(2), active_dims=[1, 0]), [[1]]),
        (lambda: kernels.OrthogonalMixing([RBFKernel()], 2), [[0, 2]]),
        (lambda: kernels.Triangular([RBFKernel(), RBFKernel(active_dims=[2])]), [[0, 2], [0]]),
        (lambda: kernels.Convolved(2, active_dims=[1]) * RBFKernel(active_dims=[0]), [[0]]),
        (lambda: kernels.Categorical(RBFKernel(), [0]), [[2], [0]]),
    ],
)
def test_each_part_of_a_kernel_compares_the_codes_that_it_sees(make, seen, tmp_path):
    def columns(model):
        return [k.columns for k in model.kernel.modules() if isinstance(k, kernels.Categorical)]

    y = np.column_stack([Y, Y**2])
    model = fit(y=y, kernel=make())
    assert columns(model) == columns(fit(y=y, kernel=model.kernel)) == seen
    law = model.predict(NEW)
    assert_close(law.mean[1], law.mean[2], 1e-9)
    assert (law.variance[1] > law.variance[0]).all()
    model.save(tmp_path / "model.opgp")
    assert_same_law(opgp.load(tmp_path / "model.opgp").predict(NEW), law, 1e-9)


def test_a_lone_column_gives_the_mean_of_each_level():
    model = opgp.fit(X["site"], Y)
    means = pd.Series(Y).groupby(PLAIN["site"]).mean()
    assert_close(model.predict(means.index).mean, means.to_numpy().copy(), 0.1)


def test_a_long_table_may_have_a_categorical_task_and_input():
    model = fit(task="batch")
    assert model.schema.categorical == ["site", None]
    assert_close(model.predict(NEW[:1]).mean, model.predict(NEW[["site", "t"]]).mean[:1, 1], 1e-9)


@pytest.mark.parametrize("solver", [solvers.Inducing(40), solvers.Iterative(tolerance=1e-9)])
def test_approximate_solvers(model, solver):
    other = model.update(NEW[:0], [])
    other.solver = solver
    assert_same_law(other.predict(NEW), model.predict(NEW), 1e-4)


def test_what_autograd_keeps_does_not_grow_with_the_levels():
    def kept(levels):
        sizes, x = [], torch.stack([torch.rand(50), torch.arange(50) % levels], 1)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            kernels.Categorical(MaternKernel(), [1]).forward(x, x)
        return sum(sizes)

    assert 0 < kept(2) == kept(50)


def test_the_diagonal_and_batches_follow_gpytorch():
    kernel = kernels.Categorical(RBFKernel(ard_num_dims=2, batch_shape=torch.Size([3])), [1])
    kernel.level_lengthscale = torch.tensor([[0.5], [1.0], [2.0]])
    x, z = torch.tensor([[0.0, 0], [1, 1]]), torch.tensor([[0.0, 4], [1, 1]])
    assert_close(kernel(x, z, diag=True)[:, 0], torch.tensor([0.2, 0.5, 0.8]), 1e-6)
    assert_close(kernel[2](x, z).to_dense(), kernel(x, z).to_dense()[2], 1e-6)


def test_mistakes_are_named(model):
    for call, message in [
        (lambda: fit(PLAIN), r"'site' of x is not numeric.*astype\('category'\)"),
        (lambda: RidgeRegressor().fit(PLAIN, Y), r"astype\('category'\)"),
        (lambda: fit(X.assign(site=X["site"].shift())), "'site' of x is missing in row 0"),
        (lambda: model.predict(NEW.assign(batch=np.nan)), "'batch' of x is missing in row 0"),
        (lambda: model.predict([[0, 1.0, 0]]), "'site' held levels; pass a table"),
        (lambda: model.predict(NEW.astype({"t": "category"})), "'t' of x .* holds categories"),
        (lambda: fit(kernel=kernels.Convolved(1)), "Convolved would read .* 'site'"),
        (lambda: fit(kernel=MaternKernel(ard_num_dims=2)), "ard_num_dims=2"),
        (lambda: fit(kernel=RBFKernel(active_dims=[3])), "active_dims"),
        (lambda: kernels.Categorical(RBFKernel(), [1, 1]), "distinct positions"),
        (lambda: fit(Y, kernel=kernels.Categorical(RBFKernel(), [1])), "x has 1 columns"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_scikit_learn(model):
    regressor = GaussianProcessRegressor(MaternKernel()).fit(X, Y)
    mean, deviation = regressor.predict(NEW, return_std=True)
    assert_close(mean, model.predict(NEW).mean, 0)
    assert_close(deviation, model.predict(NEW).stddev, 0)
    assert list(regressor.feature_names_in_) == list(X)
    ridge = RidgeRegressor(alpha=0.01).fit(X, Y)
    assert_close(RidgeRegressor(alpha=0.01).fit(X[::-1], Y[::-1]).predict(NEW), ridge.predict(NEW))
    assert ridge.predict(NEW)[1] == pytest.approx(ridge.predict(NEW)[2])
    for estimator in regressor, ridge:
        assert cross_val_score(estimator, X, Y, cv=3).mean() > 0.8
    assert ridge.fit(PLAIN[["t"]], Y).predict(NEW[["t"]]).shape == (4,)


def test_plots(model):
    def ticks(figure):
        return [label.get_text() for label in figure.axes[0].get_xticklabels()]

    known = PLAIN["site"].unique().tolist()
    assert ticks(plot.predictions(model, along="site")) == known
    figure = plot.predictions(model, NEW[:3], along="site")
    assert ticks(figure) == [*known, "moon", "mars"]
    assert_close(figure.axes[0].lines[0].get_ydata(), model.predict(NEW[:3]).mean)
    t, curve = plot.predictions(model, along="t").axes[0].lines[0].get_data()
    usual = pd.DataFrame({"t": t}).assign(**PLAIN[["site", "batch"]].mode().iloc[0])
    assert_close(curve, model.predict(usual).mean)
    with pytest.raises(ValueError, match="not categories"):
        plot.vector_field(fit(y=np.column_stack([Y, Y**2])))
    pyplot.close("all")


@pytest.mark.parametrize(
    "options",
    [
        {"mean": "linear"},
        {"kernel": kernels.Trend() + MaternKernel()},
        {"kernel": kernels.Separable(kernels.Trend() + MaternKernel(), [[1.0]])},
    ],
    ids=["linear mean", "trend", "trend with a fixed coupling"],
)
def test_slopes_do_not_read_the_codes(options):
    order = np.argsort(-WHICH, stable=True)  # the levels appear in another order
    first, second = (fit(X.iloc[rows], Y[rows], **options) for rows in (np.arange(40), order))
    assert not torch.equal(first.data.x[order], second.data.x)
    assert_same_law(first.predict(NEW), second.predict(NEW), 1e-3)


def test_a_linear_mean_leaves_the_levels_to_the_kernel(tmp_path):
    model = fit(y=SHIFTS[WHICH] + PLAIN["t"].to_numpy() / 50 + Y / 100, mean="linear")
    assert model.coefficients.names == ("intercept", "t")
    assert model.coefficients.estimate[1].item() == pytest.approx(1 / 50, rel=0.03)
    law = model.predict(NEW)
    assert law.mean[0].item() == pytest.approx(8, abs=0.1) and law.stddev[0] < 0.1
    assert_close(law.mean[1], law.mean[2])
    assert 0.5 < law.stddev[1] < 3  # the sites differ by about 1.2
    model.save(tmp_path / "model")
    assert opgp.load(tmp_path / "model").coefficients.names == ("intercept", "t")
    assert fit(X[["site"]], mean="linear").coefficients.names == ("intercept",)
