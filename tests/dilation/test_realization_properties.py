"""Random realizations, in any units, against the Gram matrices that they are made from."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opgp import dilation
from tests.catalogue import normal
from tests.reference import assert_close
from tests.strategies import SCALES, SEEDS, seeded
from tests.tables import Table, blockwise, random_gram, sites

SIZES = st.integers(1, 3)


@pytest.mark.parametrize("complex", [False, True], ids=["real", "complex"])
@seeded(40)
@given(SEEDS, SIZES, SIZES, SIZES, st.integers(0, 3), st.sampled_from([None, 0, 2]), SCALES)
def test_the_realization_reproduces_its_kernels(complex, seed, n, d, e, rank, l1_rank, scale):
    """K_i = T* L_i T + M, so that K = T* L T."""
    torch.manual_seed(seed)
    transform = normal(e, rank, complex=complex) @ normal(rank, d, complex=complex)
    wide, x = blockwise(transform, n), sites(n)
    l1, l2, shared = (
        scale**2 * random_gram(size, count, complex)
        for size, count in ((n * e, l1_rank), (n * e, None), (n * d, None))
    )
    k1, k2 = (wide.mH @ gram @ wide + shared for gram in (l1, l2))
    signed = Table(l1, e) - Table(l2, e)
    found = dilation.realize(Table(k1, d) - Table(k2, d), signed, transform, x)

    v = [part.V.to_dense().to(wide) for part in (found.k1, found.k2, found.l1, found.l2)]
    for factor, gram in zip(v, (k1, k2, l1, l2), strict=True):
        assert_close(factor.mH @ factor, gram)
    source, target = torch.cat([v[1], v[2] @ wide]), torch.cat([v[0], v[3] @ wide])
    assert_close(found.W.to_dense(), target @ torch.linalg.pinv(source, rtol=1e-10), 1e-7)
    outputs = torch.cat([found.transfer(i) @ found.k2.at(i) for i in range(n)], 1)
    assert_close(outputs.mH @ outputs, k1, 1e-7)
    response = found.respond(torch.eye(found.k1.rank)).flatten(1)
    assert_close(response.T @ response.conj(), k1, 1e-7)
    draws, right = found.sample(2), transform.conj()
    assert_close(draws.k1 + draws.l2 @ right, draws.k2 + draws.l1 @ right, 1e-7)

    with pytest.raises(dilation.HypothesisError, match="K ≠ T"):
        dilation.realize(Table(1.001 * k1, d) - Table(k2, d), signed, transform, x)
