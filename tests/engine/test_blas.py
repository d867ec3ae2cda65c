"""Limits on BLAS's threads end cleanly, in whichever order their threads finish."""

import scipy.linalg  # noqa: F401  (it loads a second BLAS)
from threadpoolctl import threadpool_info, threadpool_limits

from latent_stream.engine.blas import ambient_blas_threads, blas_limit


def blas_threads():
    return {lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"}


def test_overlapping_limits_give_back_the_original_setting():
    with threadpool_limits(3, "blas"):
        original, first, second = blas_threads(), blas_limit(2), blas_limit(1)
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert blas_threads() <= {1}
        assert set(ambient_blas_threads()) == original
        second.__exit__(None, None, None)
        assert blas_threads() == original
