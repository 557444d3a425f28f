import numpy as np
import pytest
import scipy.stats
import torch
from gpytorch.kernels import MaternKernel, RQKernel

from opgp import kernels, stats
from opgp.kernels import distances
from tests.catalogue import normal
from tests.reference import assert_close, assert_same_gradients, matern


@pytest.mark.parametrize("n", [7, 1100])
def test_mmd_and_witness_against_the_whole_matrix(n):
    kernel, x, y = MaternKernel().double(), normal(n, 2).requires_grad_(), 0.5 + normal(9, 2)
    xx, yy, xy = (matern(a, b, kernel.lengthscale, 2.5) for a, b in ((x, x), (y, y), (x, y)))
    plain = xx.mean() + yy.mean() - 2 * xy.mean()
    assert_close(stats.mmd2(x, y, kernel=kernel), plain)
    assert_same_gradients(stats.mmd2(x, y, kernel=kernel), plain, [x, kernel.raw_lengthscale])
    unbiased = (xx.sum() - n) / (n * (n - 1)) + (yy.sum() - 9) / 72 - 2 * xy.mean()
    assert_close(stats.mmd2(x, y, kernel=kernel, unbiased=True), unbiased)
    assert_close(stats.witness(x, y, kernel=kernel)(y), xy.mean(0) - yy.mean(0))
    twice = torch.cat([y, y[:1]])
    assert_close(
        stats.mmd2(x, y, kernel=kernel, y_weights=[2] + 8 * [1]),
        stats.mmd2(x, twice, kernel=kernel),
    )


def test_the_energy_distance_is_the_mmd_of_the_distance_kernel():
    x, y = normal(20), 1 + normal(15)
    expected = scipy.stats.energy_distance(x, y) ** 2
    assert_close(stats.energy_distance(x, y), expected)
    assert_close(
        stats.mmd2(x, y, kernel=kernels.DistanceKernel(distances.Lp(None, 2), [[3.0]])), expected
    )


def test_the_default_bandwidth_is_the_median_distance():
    x, y = 1e6 * normal(10, 3), 1e6 * normal(11, 3)
    median = torch.pdist(torch.cat([x, y])).median()
    result = stats.two_sample_test(x, y)
    assert_close(result.kernel.lengthscale[0, 0], median)
    assert result.statistic == pytest.approx(stats.mmd2(x, y).item())


def test_the_p_value_is_valid_and_seeded():
    values = [
        stats.two_sample_test(normal(8, 2), normal(5, 2), permutations=19).pvalue
        for _ in range(600)
    ]
    assert min(values) == 0.05
    assert np.mean(np.array(values) <= 0.1) == pytest.approx(0.1, abs=0.04)
    x, y = normal(9), normal(9)
    runs = [
        stats.two_sample_test(x, y, generator=torch.Generator().manual_seed(s)).null
        for s in (1, 1, 2)
    ]
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])
    assert stats.two_sample_test(np.ones(6), np.ones(7)).pvalue == 1


def test_the_p_value_approaches_the_exact_one_despite_ties():
    assert stats.two_sample_test([0, 0, 0], [1, 1, 1], permutations=20_000).pvalue == pytest.approx(
        0.1, abs=0.01
    )


def test_it_tells_curves_and_measures_apart():
    rng, t = np.random.default_rng(0), np.linspace(0, 1, 30) ** 2
    first, second = (rng.normal(size=(25, 1)) * np.sin(k * t) for k in (3, 9))
    assert (
        stats.two_sample_test(first, second, kernel=kernels.Radial(distances.Lp(t, 1.5))).pvalue
        < 0.01
    )
    narrow, wide, alike = (
        [rng.normal(0, s, rng.integers(20, 60)) for _ in range(12)] for s in (1, 1.6, 1)
    )
    for kernel in (None, kernels.Radial(distances.Monge())):
        assert stats.two_sample_test(narrow, wide, kernel=kernel).pvalue < 0.01
        assert stats.two_sample_test(narrow, alike, kernel=kernel).pvalue > 0.05
    assert stats.witness(narrow, wide)(alike).min() > stats.witness(narrow, wide)(wide).median()


def test_bad_samples_are_refused():
    for x, y in [(np.zeros((3, 2)), np.zeros((3, 1))), ([], [1.0])]:
        with pytest.raises(ValueError, match="x and y must"):
            stats.mmd2(x, y)


def test_any_untouched_lengthscale_is_calibrated():
    x, y = normal(60, 2), 2 * normal(60, 2)
    assert stats.two_sample_test(1e-6 * x, 1e-6 * y, kernel=RQKernel()).pvalue < 0.01
