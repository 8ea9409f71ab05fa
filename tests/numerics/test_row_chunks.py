"""The threaded passes keep their order and stop at an interrupt."""

import numpy as np
import pytest

from jeffreys_t.numerics.row_statistics import map_row_chunks
from jeffreys_t.utils.threads import map_in_threads


def test_chunks_cover_the_rows_in_order():
    values = np.arange(2000.0).reshape(2, -1)
    actual = map_row_chunks(lambda chunk: values[:, chunk], 1000, 4000, "Test")
    np.testing.assert_array_equal(actual, values)


def test_interrupt_cancels_the_remaining_tasks():
    started = []

    def run_task(index):
        started.append(index)
        if index == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        map_in_threads(run_task, range(10_000), "Test")
    assert len(started) < 50
