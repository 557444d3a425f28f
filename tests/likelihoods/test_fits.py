"""`fit` with likelihoods: known truths, hard data, tables, files and errors."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel
from matplotlib import pyplot
from scipy import stats

import opgp
from opgp import likelihoods, plot, solvers
from opgp.botorch import Model
from tests.likelihoods.test_posteriors import Gamma
from tests.reference import assert_close

NEW = np.linspace(0.2, 5.8, 30)


def wave(x):
    return np.sin(1.3 * x) + 0.15 * x


TRUTHS = {
    # the likelihood, the expected value from f, and a draw of y from that
    "Bernoulli": (
        "bernoulli",
        lambda f: 1 / (1 + np.exp(-2 * f)),
        lambda r, p: r.random(len(p)) < p,
    ),
    "binomial": (likelihoods.Binomial(12), stats.norm.cdf, lambda r, p: r.binomial(12, p)),
    "Poisson": ("poisson", lambda f: 2 + 1.5 * f, lambda r, m: r.poisson(m)),
    "large counts": ("poisson", lambda f: 1e7 + 1e4 * f, lambda r, m: r.poisson(m)),
    "negative binomial": (
        "negative-binomial",
        lambda f: 20 * np.exp(f),
        lambda r, m: r.negative_binomial(3, 3 / (3 + m)),
    ),
    "Student": ("student", lambda f: 1e-6 * f, lambda r, m: m + 1e-7 * r.standard_t(2, len(m))),
    "censored": (
        likelihoods.Censored(lower=100),
        lambda f: 100 + f,
        lambda r, m: np.maximum(m + 0.2 * r.normal(size=len(m)), 100),
    ),
    "own": (Gamma(), np.exp, lambda r, m: r.gamma(3, m / 3)),
}


@pytest.mark.parametrize("name", TRUTHS)
def test_intervals_cover_the_truth(name):
    (likelihood, expected, draw), covered, gains = TRUTHS[name], [], []
    truth = expected(wave(NEW))
    for seed in range(4):
        random = np.random.default_rng(seed)
        x = random.uniform(0, 6, 80)
        y = draw(random, expected(wave(x)))
        law = opgp.fit(
            x, y, likelihood=likelihood, kernel=MaternKernel() if seed else None
        ).predict(NEW)
        lower, upper = (bound.numpy() for bound in law.interval())
        covered.append((lower <= truth) & (truth <= upper))
        gains.append((law.mean.numpy() - truth).std() / truth.std())
    assert np.mean(covered) > 0.87 and np.mean(gains) < 0.5


def test_separable_labels_and_constant_values():
    x = np.linspace(0, 6, 40)
    chances = opgp.fit(x, x > 3, likelihood="bernoulli").predict([1.0, 3.0, 5.0]).mean
    assert chances[0] < 0.03 and 0.3 < chances[1] < 0.7 and chances[2] > 0.97
    for likelihood in "poisson", "negative-binomial", "bernoulli":
        law = opgp.fit(x, 0 * x, likelihood=likelihood).predict([3.0])
        assert 0 < law.mean < 0.08 and 0.02 < law.interval()[1] < 0.4  # about 3 in 40


def test_no_events_mean_the_same_in_any_unit_of_exposure():
    x, exposure = np.linspace(0, 6, 40), np.geomspace(0.01, 10, 40)
    laws = [
        opgp.fit(
            x, 0 * x, likelihood=likelihoods.Poisson(unit * exposure), kernel=RBFKernel()
        ).predict([3.0, 30.0], exposure=unit)
        for unit in (1, 1e4)
    ]
    assert_close(laws[0].mean, laws[1].mean, 1e-3)
    assert (laws[0].mean < 0.2).all()
    linear = opgp.fit(x, x == 6, likelihood="poisson", mean="linear", kernel=RBFKernel())
    assert linear.predict([0.0]).mean < 0.2


@pytest.mark.parametrize("limit", [0.0, 0.8])
def test_mostly_censored_noise_is_not_taken_for_signal(limit):
    y = np.maximum(np.random.default_rng(1).normal(size=50), limit)
    model = opgp.fit(np.linspace(0, 10, 50), y, likelihood=likelihoods.Censored(limit))
    assert 0.5 < model.likelihoods[0].scale < 1.5


def test_successes_that_pile_up_at_the_trials():
    model = opgp.fit(
        range(40), 40 * [1000], likelihood=likelihoods.Binomial(1000), kernel=RBFKernel()
    )
    assert model.predict([2.0], noisy=True).interval()[0] >= 999


@pytest.mark.parametrize("name", ["ties", "constant", "precise", "millions"])
def test_data_with_next_to_no_noise(name):
    x, random = np.linspace(0, 10, 40), np.random.default_rng(0)
    y, truth, likelihood = {
        "ties": (np.round(3 + 0.3 * random.normal(size=40)), 3, "student"),
        "constant": (3 + 0 * x, 3, "student"),
        "precise": (2 * x + 1e-3 * random.normal(size=40), 10, "student"),
        "millions": (random.poisson(1e6 * np.exp(np.sin(x))), 1e6 * np.exp(np.sin(5)), "poisson"),
    }[name]
    law = opgp.fit(x, y, likelihood=likelihood).predict([5.0])
    assert abs(law.mean - truth) < 3 * law.stddev + 1e-9 < 0.3 * truth


def test_labels_in_any_container():
    x, codes = np.arange(12.0), np.repeat([0, 1, 2], 4)
    options = {"likelihood": "classes", "kernel": RBFKernel(), "average": False}
    words = np.array(["a", "b", "c"])[codes]
    expected = opgp.fit(x, pd.Series(words), **options).predict(x, noisy=True)
    for y in words, words.tolist(), 10 * codes - 10, torch.tensor(codes + 1):
        law = opgp.fit(x, y, **options).predict(x, noisy=True)
        assert_close(law.log_density(y), expected.log_density(words))
    with pytest.warns(UserWarning, match="'A' and 'a'"):
        opgp.fit(x, ["A", *words[1:]], **options)
    never = pd.Series(pd.Categorical(12 * ["no"], ["no", "yes"]), name="sick")
    assert opgp.fit(x, never, kernel=RBFKernel()).predict([1.0]).names == ("sick=no", "sick=yes")


def test_a_measurement_informs_a_rare_label():
    random = np.random.default_rng(0)
    x = random.uniform(0, 15, 120)
    f = 2 * np.sin(1.3 * x)
    labels = np.where(np.arange(120) < 15, f + random.normal(size=120) > 0, np.nan)
    y, new = np.column_stack([f + 0.1 * random.normal(size=120), labels]), np.linspace(0, 15, 99)
    options, truth = {"kernel": RBFKernel()}, stats.norm.cdf(2 * np.sin(1.3 * new))
    joint = opgp.fit(x, y, likelihood={1: "bernoulli"}, **options).predict(new).mean[:, 1]
    alone = opgp.fit(x, labels, likelihood="bernoulli", **options).predict(new).mean
    assert (joint.numpy() - truth).std() < 0.6 * (alone.numpy() - truth).std()


def test_outputs_of_different_lengthscales_get_their_own():
    random = np.random.default_rng(0)
    x = random.uniform(0, 6, 70)
    counts, level = random.poisson(np.exp(2 + np.sin(x * (3 + 0.6 * x)))), 0.1 * x**2
    y = np.column_stack([counts, level + 0.3 * random.standard_t(4, 70)])
    model = opgp.fit(x, y, likelihood=["poisson", "student"])
    assert model.search.chosen == "a kernel for each output"
    assert (model.predict(x).mean[:, 1].numpy() - level).std() < 0.12


def table(n=36):
    random = np.random.default_rng(0)
    x = pd.DataFrame({"dose": random.uniform(0, 6, n)}, index=range(10, 10 + n))
    f, area = wave(x["dose"].to_numpy()), random.uniform(1, 3, n)
    y = {
        "weight": np.exp(f + 0.1 * random.normal(size=n)),
        "kind": pd.Categorical(np.array(["low", "mid", "top"])[np.digitize(f, [0, 0.9])]),
        "pests": random.poisson(area * np.exp(f)),
        "sick": np.where(f + random.normal(size=n) > 0.5, "yes", "no"),
    }
    y = pd.DataFrame(y, index=x.index)
    return x, y.mask(random.random(y.shape) < 0.1), area


def mixed(x, y, area):
    each = {"pests": likelihoods.Poisson(area), "sick": "bernoulli"}
    return opgp.fit(x, y, likelihood=each, transform={"weight": "log"}, kernel=MaternKernel())


@pytest.fixture(scope="module")
def fitted():
    return mixed(*table())


def test_a_mixed_table(fitted):
    x, y, area = table()
    mean = fitted.predict(x).to_frame()
    assert list(mean) == ["weight", "kind=low", "kind=mid", "kind=top", "pests", "sick=yes"]
    assert mean.index.equals(x.index) and (mean > 0).all(axis=None)
    assert_close(mean.filter(like="kind").sum(axis=1).to_numpy(), np.ones(len(x)))
    seen = y["kind"].notna()
    assert (mean.filter(like="kind").idxmax(axis=1).str[5:] == y["kind"])[seen].mean() > 0.85
    new = fitted.predict(x, exposure=area)
    assert_close(new.mean[:, 4], area * mean["pests"].to_numpy())
    for law in new, fitted.loo(), fitted.loo(np.arange(len(x)) % 3):
        scores = law.log_density(y[y.columns[::-1]])
        assert (scores.isnan().numpy() == y.isna().to_numpy()).all() and scores.nanmean() > -1.2
    filled = fitted.fill().to_frame()
    assert filled.notna().all(axis=None)
    assert (filled["kind=top"] == (y["kind"] == "top"))[seen].all()
    assert len(new.latent.names) == 5 == len(fitted.components(x)["mean"].names)
    assert all(word in str(fitted) for word in ("Classes", "Poisson", "expectation propagation"))
    for picture, panels in (plot.predictions, 6), (plot.correlations, 3), (plot.calibration, 1):
        assert len(picture(fitted).axes) == panels
    pyplot.close("all")


def test_the_units_of_one_output_change_nothing_else():
    x, y, _ = table()
    options = {"likelihood": {"weight": "student", "sick": "bernoulli"}, "kernel": RBFKernel()}
    laws = [
        opgp.fit(x, y[["sick"]].assign(weight=unit * y["weight"]), **options).predict(x)
        for unit in (1, 1e9)
    ]
    assert_close(laws[1].mean / torch.tensor([1, 1e9]).double(), laws[0].mean, 1e-3)


def test_polars_and_other_names_give_the_same_model(fitted):
    x, y, area = table()
    y["kind"] = y["kind"].cat.rename_categories({"low": "z", "mid": "a", "top": "m"})
    other = mixed(pl.from_pandas(x), pl.from_pandas(y), area)
    assert_close(other.predict(x).mean[:, [0, 3, 1, 2, 4, 5]], fitted.predict(x).mean)


def test_files_and_updates(fitted, tmp_path):
    x, y, _ = table()
    fitted.save(tmp_path / "model")
    loaded = opgp.load(tmp_path / "model")
    assert_close(loaded.predict(x, exposure=2).variance, fitted.predict(x, exposure=2).variance)
    more = loaded.update(
        x[:1], pd.DataFrame({"pests": [900], "kind": ["low"]}, x.index[:1]), exposure=30
    )
    assert more.predict(x[:1]).mean[0, 4] > 2 * loaded.predict(x[:1]).mean[0, 4]
    with pytest.raises(ValueError, match="need exposure="):
        loaded.update(x[:1], y[:1])
    with pytest.raises(ValueError, match="'kind' of y has 'odd' in row 0"):
        loaded.update(x[:1], pd.DataFrame({"kind": ["odd"]}, x.index[:1]), exposure=1)


@pytest.mark.parametrize(
    "likelihood",
    [
        likelihoods.StudentT(7),
        likelihoods.Censored(np.linspace(0, 2, 12), 5),
        likelihoods.Censored(upper=4),
        likelihoods.Binomial(9),
        likelihoods.NegativeBinomial(2.0),
    ],
    ids=lambda likelihood: type(likelihood).__name__,
)
def test_each_likelihood_is_saved(likelihood, tmp_path):
    y = [0, 1, 0, 2, 3, 2, 5, 4, 7, 6, 6, 8]
    model = opgp.fit(range(12), y, likelihood=likelihood, kernel=RBFKernel(), average=False)
    model.save(tmp_path / "model")
    assert_close(opgp.load(tmp_path / "model").loo().log_density(y), model.loo().log_density(y))


def test_a_transform_for_each_output():
    random = np.random.default_rng(0)
    x = random.uniform(0, 6, 30)
    y = np.column_stack([wave(x), np.cos(x)]) + 0.1 * random.normal(size=(30, 2))
    plain = opgp.fit(x, y, kernel=RBFKernel())
    given = np.column_stack([np.exp(y[:, 0]), y[:, 1]])
    model = opgp.fit(x, given, kernel=RBFKernel(), transform=["log", None])
    law, expected = model.predict(x, noisy=True), plain.predict(x, noisy=True)
    assert_close(law.latent.mean, expected.mean, 1e-6)
    assert_close(law.mean[:, 0], (expected.mean + expected.variance / 2)[:, 0].exp(), 1e-6)
    assert_close(law.log_density(given), expected.log_density(y) - torch.tensor(y * [1, 0]), 1e-6)
    assert_close(model.log_prob(), plain.log_prob() - y[:, 0].sum(), 1e-6)
    known = opgp.fit(x, given, kernel=RBFKernel(), transform={0: "log"}, noise=0.001)
    assert_close(
        known.predict(x, noise=0.5).variance[:, 1],
        known.predict(x, noisy=True).variance[:, 1] + 0.5,
    )


def test_non_detects_on_the_log_scale():
    random = np.random.default_rng(0)
    x = random.uniform(0, 6, 60)
    y = np.exp(wave(x) + 0.2 * random.normal(size=60))
    options = {"likelihood": likelihoods.Censored(1.0), "transform": "log", "kernel": RBFKernel()}
    zeros, limits = (opgp.fit(x, np.where(y < 1, fill, y), **options) for fill in (0, 1))
    assert_close(zeros.predict(NEW).mean, limits.predict(NEW).mean)
    assert zeros.predict([3.6]).median < 0.85
    law = zeros.predict([3.0], noisy=True)
    draws = law.sample(20_000)
    assert_close(law.log_density([0.0]).exp(), (draws < 1).double().mean(0), 0.03)
    assert_close(law.mean, draws.mean(0), 0.02)


def test_noise_that_is_said_to_vary():
    random = np.random.default_rng(0)
    x = np.linspace(0, 6, 30)
    model = opgp.fit(
        x, wave(x) + 0.02 * np.exp(x / 2) * random.normal(size=30), likelihood="varying"
    )
    quiet, loud = model.predict([0.5, 5.5], noisy=True).stddev
    assert loud > 3 * quiet and not model.outliers.any()


def test_a_long_series_of_counts_is_a_state_space():
    t = np.arange(1500.0)
    rate = np.exp(np.sin(t / 60))
    y = np.random.default_rng(0).poisson(rate)
    model = opgp.fit(t, y, likelihood="poisson", kernel=MaternKernel(1.5), dtype=torch.float32)
    assert model.report.solver == "state space"
    assert (model.predict(t).mean.numpy() / rate).std() < 0.15


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([0, 1, 2], {"likelihood": "bernoulli"}, "y is 2 in row 2, .* column 0, .* 0 or 1"),
        (pd.DataFrame({"n": [1, -1, 0]}), {"likelihood": "poisson"}, "row 1, .* column 'n'"),
        ([0, 1.5, 2], {"likelihood": "negative-binomial"}, "y is 1.5 .* whole numbers"),
        ([0, 3, 2], {"likelihood": likelihoods.Binomial([2, 2, 2])}, "trials 2 in row 1"),
        ([0, 3, 2], {"likelihood": likelihoods.Poisson([1, 0, 2])}, "positive exposure"),
        ([0, 3, 2], {"likelihood": likelihoods.Poisson([1, 2])}, "each of 3 rows"),
        ([0, 3, 2], {"likelihood": likelihoods.Censored(2, 1)}, "below the upper"),
        ([0, 3, 2], {"likelihood": Gamma()}, "positive values"),
        ([0, 3, 2], {"likelihood": "poison"}, "must be None, one of"),
        ([0, 3, 2], {"likelihood": ["poisson", "student"]}, "2 entries"),
        ([0, 3, 2], {"likelihood": {"a": "poisson"}}, "names 'a'"),
        ([1, 3, 2], {"likelihood": "poisson", "transform": "log"}, "takes no transform"),
        ([1, 3, 2], {"likelihood": "poisson", "noise": 0.1}, "Only Gaussian"),
        ([1, 3, 2], {"likelihood": "poisson", "solver": solvers.Inducing(2)}, "VariationalModel"),
        ([1j, 3, 2], {"likelihood": "student"}, "real table"),
        ([1, 3, 2], {"likelihood": "varying"}, "at least 8 rows"),
        (pd.Series(list("abc")), {"likelihood": "bernoulli"}, "classes"),
        (pd.Series(list("aaa"), dtype="category"), {}, "from 2 to 100"),
        (
            pd.Series([0, 3, 2]),
            {"likelihood": likelihoods.Poisson(pd.Series(1, [2, 1, 0]))},
            "indexes",
        ),
    ],
)
def test_bad_input(y, options, message):
    with pytest.raises(ValueError, match=message):
        opgp.fit([0.0, 1.0, 2.0], y, **options)


def test_what_takes_only_gaussian_laws_refuses():
    model = opgp.fit(range(5), [0, 1, 0, 3, 4], likelihood="poisson", kernel=RBFKernel())
    with pytest.raises(ValueError, match="Gaussian likelihoods"):
        Model(model)
    with pytest.raises(TypeError, match="Score its draws"):
        opgp.stats.crps(model.predict([1.0]), [1.0])
    with pytest.raises(ValueError, match="noisy=True"):
        model.predict([1.0]).log_density([1])
    with pytest.raises(ValueError, match="takes trials="):
        model.predict([1.0], trials=3)
