"""What the property tests share."""

from hypothesis import settings
from hypothesis import strategies as st

SCALES = st.sampled_from([1e-8, 1.0, 1e8])
SEEDS = st.integers(0, 9999)


def seeded(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)
