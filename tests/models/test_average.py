"""Averages of models, and values that are set aside, against dense mixtures."""

import copy
import pickle

import gpytorch
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel

import opgp
from opgp import kernels
from tests.averaged import COPY, ORIGINAL, OUTLIER, D, averaged, mixture
from tests.catalogue import Delayed, learned, normal, points, separable, with_gaps
from tests.reference import Dense, assert_close, assert_draws, assert_same_gradients

both = pytest.mark.parametrize("complex", [False, True], ids=["real", "complex"])


def assert_law(law, mean, covariance, tolerance=1e-8):
    assert_close(law.mean, mean, tolerance)
    assert_close(law.covariance, covariance, tolerance)
    assert_close(law.point_covariance, torch.einsum("iaib->iab", covariance), tolerance)
    assert_close(law.variance, torch.einsum("iaia->ia", covariance).real, tolerance)


@both
@pytest.mark.parametrize("noisy", [False, True])
def test_moments_intervals_and_draws_are_one_law(complex, noisy):
    case, x = averaged(complex, aside=True), points(3)
    mean, covariance = case.predict(x)
    covariance = covariance + noisy * case.noise(x)
    law = case.model.predict(x, noisy=noisy)
    assert_law(law, mean, covariance)
    assert_draws(law.sample(20_000), mean, covariance)
    deviation = (torch.einsum("iaia->ia", covariance).real / (1 + complex)).sqrt()
    assert_close(law.interval(0.95)[1].real, mean.real + 1.959963985 * deviation)


@both
def test_batches_are_independent_laws(complex):
    case, x = averaged(complex), points(6).view(2, 3, 2)
    law = case.model.predict(x)
    means, covariances = zip(*map(case.predict, x), strict=True)
    assert_close(law.covariance, torch.stack(covariances))
    joint = torch.block_diag(*(covariance.view(6, 6) for covariance in covariances))
    assert_draws(law.sample(20_000), torch.stack(means), joint)


@both
def test_gradients_reach_x_alone(complex):
    case, x = averaged(complex), points(3).requires_grad_()
    law, (mean, covariance) = case.model.predict(x), case.predict(x)
    found = law.mean.abs().sum() + law.covariance.abs().sum()
    assert_same_gradients(found, mean.abs().sum() + covariance.abs().sum(), [x])
    assert not case.model.predict(x.detach()).variance.requires_grad


def test_logarithms_are_averaged():
    case, x = averaged(aside=True, log=True), points(3)
    law, (mean, covariance) = case.model.predict(x), case.predict(x)
    assert_law(law.log, mean, covariance)
    assert_close(law.mean, (mean + torch.einsum("iaia->ia", covariance) / 2).exp())
    assert_draws(law.sample(20_000).log(), mean, covariance)


def unobserved(case, row, y):
    """The law of one row of the table, given `y`: its mean (d,) and covariance (d, d)."""
    laws = []
    for gram, mean, blocks in case.twins:
        joint = gram(case.x, case.x) + torch.block_diag(*blocks(case.x))
        seen, cells = ~y.flatten().isnan(), slice(D * row, D * row + D)
        gain = torch.linalg.solve(joint[seen][:, seen], joint[seen][:, cells]).mH
        residual = (y - mean(case.x)).flatten()[seen]
        covariance = joint[cells, cells] - gain @ joint[seen][:, cells]
        laws.append((mean(case.x)[row] + gain @ residual, covariance))
    return mixture(case.weights, laws)


@both
@pytest.mark.parametrize("by", ["point", "entry", "group"])
@pytest.mark.parametrize("count", [1, 3])
def test_loo(complex, by, count):
    case, groups = averaged(complex, count=count, aside=True), torch.arange(12) // 2
    law = case.model.loo(groups.tolist() if by == "group" else by)
    for row, column in (0, 0), (3, 0), (5, 1), (ORIGINAL, 1):
        y = case.y.clone()
        y[{"point": row, "entry": (row, column), "group": groups == groups[row]}[by]] = torch.nan
        mean, covariance = unobserved(case, row, y)
        assert_close(law.mean[row, column], mean[column])
        assert_close(law.variance[row, column], covariance[column, column].real)
    at = case.x[OUTLIER[0]][None]
    mean, covariance = case.predict(at)
    assert_close(law.mean[OUTLIER], mean[0, 1])
    assert_close(law.variance[OUTLIER], (covariance + case.noise(at))[0, 1, 0, 1].real)
    assert torch.equal(law.variance[COPY], law.variance[ORIGINAL])
    assert torch.equal(law.mean.isnan(), case.model.data.y.isnan())
    if by == "point":
        y = case.y.index_fill(0, torch.tensor(0), torch.nan)
        assert_close(law.point_covariance[0], unobserved(case, 0, y)[1])


@both
def test_fill_predicts_gaps_and_outliers_and_keeps_the_rest(complex):
    case = averaged(complex, aside=True)
    law = case.model.fill()
    for row in 0, OUTLIER[0], 5:
        mean, covariance = unobserved(case, row, case.y)
        assert_close(law.mean[row], mean)
        assert (law.point_covariance[row] - covariance).abs().max() < 1e-8
    assert_close(law.mean[COPY], case.y[ORIGINAL])


@both
def test_components_are_mixtures_too(complex):
    case, x = averaged(complex, aside=True), points(3)
    case.model.average.members[2].kernel.name = "other"
    parts, zero = case.model.components(x), torch.zeros(3, D, 3, D)
    assert list(parts) == ["mean", "matern", "other"]
    laws = [(dense.mean(x), *dense.predict(x)) for dense in case.dense()]
    assert_law(parts["mean"], *mixture(case.weights, [(level, zero) for level, _, _ in laws]))
    for name, held in ("matern", [1, 1, 0]), ("other", [0, 0, 1]):
        own = [(h * (m - level), h * c) for h, (level, m, c) in zip(held, laws, strict=True)]
        assert_law(parts[name], *mixture(case.weights, own))


def reweighed(case, x, after):
    gains = [new.log_prob() - old.log_prob() for new, old in zip(after, case.dense(), strict=True)]
    weights = (case.weights.log() + torch.stack(gains)).softmax(0)
    weights = weights * (weights >= 1e-3)
    return mixture(weights / weights.sum(), [dense.predict(x) for dense in after])


@both
@pytest.mark.parametrize("kind", ["plain", "steps", "known noise", "coupling", "noise kernel"])
def test_update_follows_bayes_rule(complex, kind):
    case, at = averaged(complex, aside=True), points(3)
    x, y, options = points(2), normal(2, D, complex=complex), {}
    if kind == "plain":
        model = case.model.update(x, y)
    elif kind == "steps":
        model = case.model.update(x[:1], y[:1]).update(x[1:], y[1:])
    elif kind == "known noise":
        model = case.model.update(x, y, noise=0.7)
        options = {"noise": 0.7 * (torch.arange(14) >= 12).double()[:, None]}
    else:
        if kind == "coupling":
            module, matrix = learned(D, complex)
            given, gram = {"noise_covariance": module}, torch.block_diag(matrix(), matrix())
        else:
            module, function = separable(D, complex)
            given, gram = {"noise_kernel": module}, function(x, x)
        model = case.model.update(opgp.Observations(x, y, **given))
        options = {"noise_gram": torch.block_diag(torch.zeros(24, 24), gram)}
    assert_law(model.predict(at), *reweighed(case, at, case.dense(x, y, **options)))
    assert model.outliers.nonzero().tolist() == [list(OUTLIER)]
    assert model.loo().variance[OUTLIER] > model.predict(case.x).variance[OUTLIER]
    assert_law(case.model.predict(at), *case.predict(at))


@both
def test_gradients_to_new_data_pass_through_the_weights(complex):
    case, at = averaged(complex), points(3)
    x, y = points(2).requires_grad_(), normal(2, D, complex=complex).requires_grad_()
    model = case.model.update(x, y)
    mean, covariance = reweighed(case, at, case.dense(x, y))
    with torch.no_grad():
        assert_close(model.predict(at).mean, mean)
    for law in model.predict(at), model.predict(at):
        found = law.mean.abs().sum() + law.covariance.abs().sum()
        assert_same_gradients(found, mean.abs().sum() + covariance.abs().sum(), [x, y])


@pytest.mark.parametrize("options", [{}, {"transform": "log", "noise": 0.01}])
def test_a_fit_records_the_densities_that_bayes_rule_starts_from(options):
    x = points(10)
    y = 2 + (4 * x).sin() + 0.1 * normal(10, 2)
    model = opgp.fit(x, y, kernel=RBFKernel(), **options)
    data = model.process.data.replace(sources=())
    found = [
        opgp.GaussianProcess(member.kernel, mean=member.mean).log_prob(member.noisy(data))
        for member in model.average.members
    ]
    assert_close(torch.stack(found), torch.tensor(model.average.densities, dtype=x.dtype), 1e-6)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.kernel.base_kernel.raw_lengthscale.data.add_(0.1),
        lambda model: model.likelihood.covariance.raw_levels.data.add_(0.1),
        lambda model: model.train().eval(),
        lambda model: model.set_train_data(targets=2 * model.data.y),
    ],
    ids=["kernel", "noise", "training", "data"],
)
def test_a_changed_model_has_no_average(change, tmp_path):
    model, x = averaged().model, points(3)
    assert not model.predict(x).mean.allclose(model.process.predict(x).mean)
    change(model)
    model.save(tmp_path / "model.opgp")
    for other in model, model.to("cpu"), opgp.load(tmp_path / "model.opgp"):
        assert other.average is None
        assert_close(other.predict(x).variance, model.process.predict(x).variance)
    assert model.update(x, normal(3, D)).average is None


@both
def test_gpytorchs_loop_leaves_out_what_is_set_aside(complex):
    case = averaged(complex, aside=True)
    model, dense = case.model.train(), case.dense()[0]
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser, values = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(4):
        optimiser.zero_grad()
        values.append(objective(model(*model.train_inputs), model.train_targets.clone()))
        (-values[-1]).backward()
        optimiser.step()
    assert_close(values[0] * 24 * (1 + complex), dense.log_prob())
    assert values[-1] > values[0] and model.outliers[OUTLIER]


@both
def test_copies_files_and_single_precision_keep_the_average(complex, tmp_path):
    case, at, path = averaged(complex, aside=True), points(3), tmp_path / "model.opgp"
    model, x, y = case.model, points(2), normal(2, D, complex=complex)
    model.predict(at)
    model.save(path)
    copies = opgp.load(path), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    for other, tolerance in *((c, 1e-8) for c in copies), (copy.deepcopy(model).float(), 1e-4):
        assert_law(other.predict(at), *case.predict(at), tolerance)
        assert_law(
            other.update(x, y).predict(at), *reweighed(case, at, case.dense(x, y)), tolerance
        )
        assert torch.equal(other.outliers, model.outliers)
    assert other.predict(at).variance.dtype == torch.float32
    model.update(x, y).save(path)
    assert_close(opgp.load(path).predict(at).mean, model.update(x, y).predict(at).mean)


def test_an_average_of_the_users_own_kernels_is_saved(tmp_path):
    def build():
        return Delayed(2) + Delayed(2).warp(lambda x: 3 * x)

    x, path = points(8), tmp_path / "model.opgp"
    model = opgp.fit(x, normal(8, 2), kernel=build(), mean=torch.cos)
    model.save(path)
    loaded = opgp.load(path, kernel=build(), mean=torch.cos)
    assert len(loaded.posteriors.weights) > 1
    assert_close(loaded.predict(x + 0.1).covariance, model.predict(x + 0.1).covariance)


def test_the_summary_says_what_is_averaged_and_set_aside():
    text = str(averaged(aside=True).model)
    for part in (
        *("Set aside as an outlier: 1\n  row 3, column 1: 30\n", "earlier ones: 1\n"),
        *("average over 3 models", "varies with:  x1", "lowest", "highest"),
    ):
        assert part in text
    assert "aside" not in (text := str(averaged(count=1).model)) and "average" not in text


@pytest.mark.parametrize("form", ["wide", "long", "one output", "log"])
def test_outliers_of_a_table_are_named_and_predicted(form):
    t = torch.linspace(0, 5, 40, dtype=torch.float64)
    y = 3 + torch.stack([t.sin(), t.cos()], 1) + 0.03 * normal(40, 2)
    y[11, 1] = 25
    table = pd.DataFrame({"t": t, "a": y[:, 0], "b": y[:, 1]}, [f"r{i}" for i in range(40)])
    options, place = {"kernel": RBFKernel(), "average": False}, "row r11, column b"
    if form == "long":
        long, place = table.melt("t", ignore_index=False), "row r11, b"
        model = opgp.fit(long[["t", "variable"]], long["value"], task="variable", **options)
    else:
        options |= {"transform": "log", "noise": 1e-4} if form == "log" else {}
        model = opgp.fit(
            table[["t"]], table["b" if form == "one output" else ["a", "b"]], **options
        )
    assert f"{place}: 25\n" in str(model)
    law = model.loo()
    assert (law.mean[model.outliers] - 3 - t[11].cos()).abs() < 0.15
    assert 0.015 < law.stddev[model.outliers] < 0.1


@pytest.mark.parametrize(("n", "d"), [(200, 3), (500, 6)])
@pytest.mark.parametrize(
    ("kind", "options", "gaps", "solver"),
    [
        (kernels.OwnKernels, {}, True, "independent outputs"),
        (kernels.OwnKernels, {}, False, "Cholesky per output"),
        (kernels.Triangular, {"shared_noise": True}, False, "Cholesky per output"),
        (kernels.Triangular, {"shared_noise": True, "complex": True}, False, "Cholesky per output"),
    ],
)
def test_outputs_with_their_own_kernels_are_scalar_problems(n, d, kind, options, gaps, solver):
    kernel = kind([MaternKernel((0.5, 1.5, 2.5)[a % 3]) for a in range(d)], **options).double()
    for raw in kernel.parameters():
        raw.data.normal_()
    x, y = points(n), normal(n, d) * 10.0 ** torch.arange(d)
    y = with_gaps(y) if gaps else y
    kernel.start(x, y.square().nanmean(0).diag())
    model = opgp.ExactModel(opgp.Observations(x, y), kernel)
    assert model.report.solver == solver
    if n < 500:
        noise = model.likelihood.covariance.matrix
        dense = Dense(lambda a, b: kernel.gram(a, b).to_dense(), x, y, noise_covariance=noise)
        assert_close(model.log_prob(), dense.log_prob())
        assert_same_gradients(model.log_prob(), dense.log_prob(), list(model.parameters()))


def test_a_fit_gives_a_triangular_kernel_and_its_noise_the_same_units():
    kernel = kernels.Triangular([RBFKernel(), MaternKernel()], shared_noise=True)
    model = opgp.fit(points(12), 100 * normal(12, 2), kernel=kernel, average=False)
    assert torch.equal(model.learned_noise.units, model.kernel.units)
    assert (model.kernel.units > 30).all()


def test_another_solver_keeps_the_average():
    case, x, y, at = averaged(), points(2), normal(2, D), points(3)
    case.model.predict(at)
    case.model.solver = opgp.solvers.Iterative(tolerance=1e-10)
    assert_law(case.model.predict(at), *case.predict(at), 1e-6)
    assert {p.report.solver for p in case.model.posteriors.processes} == {case.model.report.solver}
    assert len(case.model.update(x, y).posteriors.weights) > 1
