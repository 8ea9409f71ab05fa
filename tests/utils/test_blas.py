from threadpoolctl import threadpool_info, threadpool_limits

from jeffreys_t.utils.blas import _limit_threads


def get_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_overlapping_callers_restore_the_thread_count():
    first, second = _limit_threads(), _limit_threads()
    with threadpool_limits(2, "blas"):
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_thread_counts() == {2}
