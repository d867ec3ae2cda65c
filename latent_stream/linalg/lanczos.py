"""A few leading singular vectors of a large matrix in memory, by the block Lanczos method.

See Golub and Van Loan (2013), "Matrix Computations", section 10.3.6.
"""

from __future__ import annotations

import numpy as np

from latent_stream.linalg.scaling import EPS

_SPARE = 6
"""Vectors in a block beyond those wanted. A rule of thumb: more take fewer but dearer steps."""
_FEWEST_STEPS, _SHARE_OF_SIDE = 12, 6
"""A slowly falling spectrum takes about this many steps. Once the basis has a sixth as many
vectors as the matrix has rows, the steps have cost as much as a dense eigendecomposition."""


def pays(side: int, count: int) -> bool:
    """Whether a matrix with this shorter side is large enough to gain, for `count` vectors."""
    return side >= _SHARE_OF_SIDE * _FEWEST_STEPS * (count + _SPARE)


def flops(k: int, p: int, count: int) -> float:
    """The operations of a typical run on k rows and p columns."""
    return 4 * k * p * (count + _SPARE) * _FEWEST_STEPS


def leading_eigenpairs(
    x: np.ndarray, count: int, angle: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """The `count` largest eigenvalues of A = xxᵀ, falling, and their vectors (k, count).

    The rows of V are an orthonormal basis of B, BA, BA², … for a random block B. The eigenvectors s
    of VAVᵀ give the estimates Vᵀs. They are done once each residual, over its gap, is under
    `angle`. None means that they converge too slowly to be worth it.
    """
    width = count + _SPARE
    most = min(x.shape) // _SHARE_OF_SIDE // width * width
    basis, products = np.empty((most, len(x))), np.empty((most, len(x)))
    block = np.random.default_rng(0).standard_normal((width, len(x)))
    for end in range(width, most + 1, width):
        new, known = slice(end - width, end), basis[: end - width]
        for _ in range(2):  # Twice is enough to make the block orthogonal to working precision.
            block = np.linalg.qr((block - block @ known.T @ known).T)[0].T
        basis[new] = block
        products[new] = block = (x @ (block @ x).T).T
        values, mix = (part[..., ::-1] for part in np.linalg.eigh(basis[:end] @ products[:end].T))
        leading = mix[:, :count].T
        vectors = leading @ basis[:end]
        residuals = leading @ products[:end] - values[:count, None] * vectors
        # The estimates' errors lie outside the basis, where the eigenvalues are below the block's.
        gaps = values[:count] - values[width - 1]
        allowed = angle * gaps + 8 * EPS * values[0]
        if (np.linalg.norm(residuals, axis=1) <= allowed).all():
            return values[:count], vectors.T
    return None
