"""Random models and chains of conditioning, in any units, against the dense reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opgp
from opgp.botorch import Model
from tests.catalogue import DATA, KERNELS, normal, points, positive
from tests.reference import Dense, assert_close
from tests.strategies import SCALES, SEEDS, seeded

STEPS = st.lists(st.tuples(st.integers(1, 2), st.booleans(), st.booleans()), max_size=3)


@seeded(80)
@given(
    SEEDS,
    st.sampled_from(sorted(set(KERNELS) - {"repeated eigenvalues"})),
    st.sampled_from(["complete", "gaps", "replicates with gaps"]),
    st.sampled_from([1, 2, 9]),
    st.integers(1, 3),
    SCALES,
    STEPS,
)
def test_each_step_equals_conditioning_afresh(seed, kernel, data, n, d, scale, steps):
    """A step has a number of points, and may give its noise or drop an output."""
    torch.manual_seed(seed)
    (kernel, gram), learned = KERNELS[kernel](d, False), 0.1 * positive(d)
    x, y = {"x": points(n), "y": normal(n, d), **DATA[data](n, d, False)}.values()
    noise = opgp.Covariance(d).double()
    noise.matrix = scale**2 * learned
    model = Model(
        opgp.ExactModel(
            opgp.Observations(x, scale * y),
            kernel.congruence(scale * torch.eye(d, dtype=torch.float64)),
            likelihood=opgp.GaussianNoise(noise),
        )
    )
    blocks, kept = learned.expand(n, d, d), torch.arange(d)
    for count, known, drop in steps:
        if drop and len(kept) > 1:
            chosen = torch.randperm(len(kept))[1:]
            model, kept = model.subset_output(chosen.tolist()), kept[chosen]
        more, values, variances = points(count), normal(2, count, d), 0.01 + normal(count, d) ** 2
        given = {"noise": scale**2 * variances[:, kept]} if known else {}
        model = model.condition_on_observations(more, scale * values[..., kept], **given)
        row = torch.full_like(values[1], torch.nan).index_copy(1, kept, values[1][:, kept])
        x, y = torch.cat([x, more]), torch.cat([y, row])
        blocks = torch.cat(
            [blocks, variances.diag_embed() if known else learned.expand(count, d, d)]
        )

    new = points(3)
    mean, covariance = Dense(gram, x, y, noise_covariance=blocks).predict(new)
    covariance = covariance + torch.block_diag(*3 * [learned]).view(3, d, 3, d)
    law = model.posterior(new.expand(2, 3, 2), observation_noise=True)
    assert_close(law.mean[1] / scale, mean[:, kept], 1e-7)
    found = law.distribution.covariance_matrix[1].view(3, len(kept), 3, -1)
    assert_close(found / scale**2, covariance[:, kept][..., kept], 1e-7)


@pytest.mark.parametrize("kernel", ["separable", "factored"])
def test_a_complex_model_is_refused(kernel):
    data = opgp.Observations(points(4), normal(4, 2, complex=True))
    with pytest.raises(ValueError, match="real outputs"):
        Model(opgp.ExactModel(data, KERNELS[kernel](2, True)[0]))
