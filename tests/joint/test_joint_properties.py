"""Random pairs of processes, in any units, against the dense reference on both together."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opgp
from opgp.joint import NoSuchProcess
from tests.catalogue import normal, with_gaps
from tests.reference import Dense, assert_close
from tests.strategies import SCALES, SEEDS, seeded
from tests.tables import Table, sites, table

N = 4
PAIRS = given(
    seed=SEEDS,
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    rank=st.sampled_from([1, 3, 30]),
    scales=st.tuples(SCALES, SCALES),
)
COMPLEX = pytest.mark.parametrize("complex", [False, True], ids=["real", "complex"])


def factors(seed, sizes, rank, complex):
    """f and g are these matrices times one white noise. `rank` bounds that of g's."""
    torch.manual_seed(seed)
    mixing = normal(N * sizes[1], rank, complex=complex) / rank**0.5
    f, g = normal(N * sizes[0], 30, complex=complex), mixing @ normal(rank, 30, complex=complex)
    return f / 30**0.5, g / 30**0.5


def pair(f, g, scales, strength=1.0):
    (d, e), f, g = (len(f) // N, len(g) // N), scales[0] * f, scales[1] * g
    cross = table(strength * f @ g.mH, d, e)
    return opgp.JointProcess(Table(f @ f.mH, d), Table(g @ g.mH, e), cross=cross)


@COMPLEX
@seeded(25)
@PAIRS
def test_conditioning_on_both_parts(complex, seed, sizes, rank, scales):
    f, g = factors(seed, sizes, rank, complex)
    both = torch.cat([f.view(N, -1, 30), g.view(N, -1, 30)], 1)

    def gram(a, b):
        return both[a.long()].flatten(0, 1) @ both[b.long()].flatten(0, 1).mH

    at = [torch.randint(N, (count,)).double() for count in (2, 3)]
    ys = [with_gaps(normal(len(x), d, complex=complex)) for x, d in zip(at, sizes, strict=True)]
    y = torch.full((5, sum(sizes)), torch.nan, dtype=f.dtype)
    y[:2, : sizes[0]], y[2:, sizes[0] :] = ys
    dense = Dense(gram, torch.cat(at), y, noise=0.1)
    mean, covariance = dense.predict(sites(N))
    first, second = (
        opgp.Observations(x, scale * values, noise=torch.tensor(0.1, dtype=x.dtype) * scale**2)
        for x, values, scale in zip(at, ys, scales, strict=True)
    )
    joint = pair(f, g, scales)
    after_first = joint.condition(first=first)
    for posterior in (
        joint.condition(first=first, second=second),
        after_first.condition(second=second),
    ):
        parts = (posterior.first, slice(sizes[0])), (posterior.second, slice(sizes[0], None))
        for (part, own), scale in zip(parts, scales, strict=True):
            law = part.predict(sites(N))
            assert_close(law.mean / scale, mean[:, own])
            assert_close(law.covariance / scale**2, covariance[:, own, :, own])

    counts = torch.tensor([(~values.isnan()).sum() for values in ys])
    jacobian = (1 + complex) * (counts * torch.tensor(scales, dtype=torch.float64).log()).sum()
    density = joint.first.log_prob(first) + after_first.second.log_prob(second)
    assert_close(density + jacobian, dense.log_prob())


@COMPLEX
@seeded(25)
@PAIRS
def test_what_one_part_leaves_of_the_other(complex, seed, sizes, rank, scales):
    f, g = factors(seed, sizes, rank, complex)
    hidden = f - f @ torch.linalg.pinv(g, rtol=1e-10) @ g  # its part orthogonal to g
    joint, x = pair(f, g, scales), sites(N)
    found = joint.conditional_covariance(x).reshape(len(f), -1) / scales[0] ** 2
    assert_close(found, hidden @ hidden.mH, 1e-6)
    assert not joint.is_independent(x) and pair(f, g, scales, 0.0).is_independent(x)


@COMPLEX
@seeded(25)
@PAIRS
def test_a_pair_exists_until_a_canonical_correlation_reaches_one(
    complex, seed, sizes, rank, scales
):
    f, g = factors(seed, sizes, rank, complex)
    first, second = (torch.linalg.pinv(part, rtol=1e-10) @ part for part in (f, g))
    limit = 1 / torch.linalg.matrix_norm(first @ second, 2)
    assert pair(f, g, scales, 0.999 * limit).existence(sites(N))
    beyond = pair(f, g, scales, 1.001 * limit)
    assert not beyond.existence(sites(N))
    with pytest.raises(NoSuchProcess):
        beyond.sample(sites(N))
