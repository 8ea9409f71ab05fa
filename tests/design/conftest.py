import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def data():
    """24 rows in which g and h are fully crossed."""
    rng, k = np.random.default_rng(0), np.arange(24)
    return pd.DataFrame(
        {
            "y": rng.normal(size=24),
            "x": rng.uniform(1, 2, 24),
            "z": rng.normal(size=24),
            "k": k % 4,
            "flag": k % 5 == 0,
            "g": list("abc") * 8,
            "h": list("uv") * 12,
        }
    )
