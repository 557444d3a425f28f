import pytest
import torch
from gpytorch.kernels import MaternKernel

import opgp
from opgp import JointProcess, Observations, kernels
from opgp.joint.kernel import NoSuchProcess
from tests.catalogue import normal, points
from tests.reference import Dense, assert_close, assert_draws
from tests.tables import Table, exact, random_gram, sites, table

TOLERANCE = 1e-9


def pair(k, t, g, d=1, e=1):
    k, t, g = (m if isinstance(m, torch.Tensor) else exact(m) for m in (k, t, g))
    return JointProcess(Table(k, d), Table(g, e), cross=table(t, d, e))


def random_pair(rank=None):
    """f has 2 outputs and g has 3, at 4 points. `rank` is that of L."""
    f, g = normal(8, 24, complex=True), normal(12, 24, complex=True)
    if rank is not None:
        g = normal(12, rank, complex=True) @ g[:rank]
    k, t, gram = f @ f.mH, f @ g.mH, g @ g.mH
    return pair(k, t, gram, 2, 3), k, t, gram


def test_the_conditional_covariance_inverts_a_block_of_the_precision():
    joint, k, t, g = random_pair()
    precision = torch.cat([torch.cat([k, t], 1), torch.cat([t.mH, g], 1)]).inverse()
    assert joint.existence(sites(4))
    assert_close(
        joint.conditional_covariance(sites(4)).view(8, 8), precision[:8, :8].inverse(), TOLERANCE
    )


@pytest.mark.parametrize("rank", [None, 4])
@pytest.mark.parametrize("seen", [4, 2])
def test_conditioning_one_part_on_the_other(rank, seen):
    joint, k, t, g = random_pair(rank)
    t, g = t[:, : 3 * seen], g[: 3 * seen, : 3 * seen]
    y = g @ normal(3 * seen, complex=True)
    law = joint.condition(second=Observations(sites(seen), y.view(seen, 3))).first.predict(sites(4))
    gain = t @ torch.linalg.pinv(g, rtol=1e-12)
    assert_close(law.mean.flatten(), gain @ y, TOLERANCE)
    assert_close(law.covariance.view(8, 8), k - gain @ t.mH, TOLERANCE)


def test_values_outside_the_range_of_a_singular_l_are_refused():
    with pytest.raises(ValueError, match="outside its range"):
        random_pair(4)[0].condition(second=Observations(sites(4), normal(4, 3, complex=True)))


def test_both_parts_may_be_observed_with_any_noise():
    joint, *_ = random_pair()
    noise, shared = opgp.Covariance(2).double(), Table(random_gram(12), 3)
    f, g, a = normal(2, 2, complex=True), normal(3, complex=True), normal(3, 3, complex=True)
    posterior = joint.first.condition(Observations(sites(2), f, noise_covariance=noise)).joint
    for rows in (slice(1), slice(1, 3)):
        data = Observations(1 + sites(3)[rows], g[rows], directions=a[rows], noise_kernel=shared)
        posterior = posterior.condition(second=data)

    x, y = exact([[0], [1], [1], [2], [3]]), torch.full((5, 2), torch.nan, dtype=torch.complex128)
    directions = torch.zeros(5, 2, 5, dtype=torch.complex128)
    y[:2], y[2:, 0], directions[:2, :, :2], directions[2:, 0, 2:] = f, g, torch.eye(2), a
    extra = torch.zeros(5, 5, 5, 5, dtype=torch.complex128)
    extra[2:, 2:, 2:, 2:] = shared.matrix.view(4, 3, 4, 3)[1:, :, 1:]
    extra[0, :2, 0, :2] = extra[1, :2, 1, :2] = torch.eye(2)
    dense = Dense(
        lambda s, t: joint.kernel.gram(s, t).to_dense(),
        x,
        y,
        directions=directions,
        noise_gram=extra.view(25, 25),
    )
    mean, covariance = dense.predict(sites(4))
    law = posterior.second.predict(sites(4))
    assert_close(law.mean, mean[:, 2:], TOLERANCE)
    assert_close(law.covariance, covariance[:, 2:, :, 2:], TOLERANCE)


def test_joint_draws_marginals_and_independence():
    joint, k, t, g = random_pair()
    f, h = joint.sample(sites(4), 20_000)
    whole = torch.cat([torch.cat([k, t], 1), torch.cat([t.mH, g], 1)])
    assert_draws(torch.cat([f.flatten(1), h.flatten(1)], 1), 0, whole)
    assert_close(joint.second.predict(sites(4)).covariance.view(12, 12), g, TOLERANCE)
    data = Observations(sites(4), f[0])
    assert_close(
        joint.first.log_prob(data), Dense(lambda *_: k, sites(4), f[0]).log_prob(), TOLERANCE
    )
    assert not joint.is_independent(sites(4))
    assert pair(k, 0 * t, g, 2, 3).is_independent(sites(4))


def test_the_schur_complement_is_that_of_gram_matrices():
    joint = pair(torch.eye(2), torch.eye(2) / 2, [[1, 0.9], [0.9, 1]])
    assert joint.existence(sites(1))
    assert joint.existence(sites(2)).schur == pytest.approx(-1.5)
    seen = joint.condition(second=Observations([0.0], [1.0]))
    for use in (lambda: joint.sample(sites(2)), lambda: seen.first.predict([1.0])):
        with pytest.raises(NoSuchProcess, match=r"Schur complement.*-1\.5"):
            use()


def test_the_range_condition_is_checked_too():
    joint = pair([[1]], [[1]], [[0]])
    found = joint.existence(sites(1))
    assert (bool(found), found.schur, found.range) == (False, 1, 1)
    with pytest.raises(NoSuchProcess, match="range condition"):
        joint.sample(sites(1))


def test_the_mean_uses_every_observed_point():
    gram = exact([[1, 0.5], [0.5, 1]])
    joint = pair(gram, gram, gram + torch.eye(2))
    law = joint.condition(second=Observations(sites(2), [0.0, 1.0])).first.predict([0.0])
    assert law.mean.item() == pytest.approx(2 / 15)


def test_equal_conditional_covariances_leave_the_means_apart():
    first, second, x = pair([[2]], [[1]], [[1]]), pair([[1.5]], [[1]], [[2]]), sites(1)
    assert first.has_conditional_covariance_of(second, x)
    assert not first.has_conditional_covariance_of(pair([[2]], [[1]], [[2]]), x)
    laws = [j.condition(second=Observations(x, [1.0])).first.predict(x) for j in (first, second)]
    assert [law.mean.item() for law in laws] == pytest.approx([1, 0.5])

    joint, k, t, g = random_pair()
    wider = g + random_gram(12)
    other = pair(k - t @ (g.inverse() - wider.inverse()) @ t.mH, t, wider, 2, 3)
    assert joint.has_conditional_covariance_of(other, sites(4))


class Tied(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel, self.weight = kernel, torch.nn.Parameter(torch.tensor(0.1))

    def forward(self, x1, x2):
        return self.weight * self.kernel.blocks(x1, x2)


def test_fit_learns_the_cross_covariance_without_leaving_what_exists():
    kernel = kernels.Separable(MaternKernel(), [[1.0]])
    x = 6 * points(50)[:, :1]
    y = torch.cat([x.sin(), -x.sin()], 1) + 0.05 * normal(50, 2)
    model = opgp.fit(x, y, kernel=JointProcess(kernel, kernel, cross=Tied(kernel)).kernel)
    assert -1.001 < model.kernel.cross.weight < -0.9
