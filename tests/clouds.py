"""Gaps in the shapes that real data has, and DINEOF, which is the usual way to fill them."""

import numpy as np
from scipy import ndimage


def hidden_patches(shape, share, widths, seed=0):
    """A mask over `share` of the cells, in smooth patches of these `widths` along each axis."""
    smooth = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), widths)
    return smooth > np.quantile(smooth, 1 - share)


def dineof_error(truth, hidden):
    """The RMS error of DINEOF in the `hidden` cells of `truth` (n, p), at its best rank.

    Beckers and Rixen (2003): the gaps start at the mean, and take the values of a truncated SVD
    until they settle. Each rank starts from the fill of the one before. The SVD is updated by a
    step of subspace iteration. From 20 on the rank grows by a tenth, and the search ends after
    four ranks in a row that are no better.
    """
    anomalies = truth - np.nanmean(np.where(hidden, np.nan, truth), 0)
    filled, spread = np.where(hidden, 0, anomalies), anomalies[~hidden].std()
    rng, vectors, errors = np.random.default_rng(0), np.zeros((truth.shape[1], 0)), []
    while vectors.shape[1] < min(truth.shape) - 1 and (
        not errors or np.argmin(errors) > len(errors) - 5
    ):
        more = min(max(vectors.shape[1] // 10, 1), min(truth.shape) - 1 - vectors.shape[1])
        vectors = np.column_stack([vectors, rng.standard_normal((len(vectors), more))])
        for step in range(300):
            vectors = np.linalg.qr(filled.T @ (filled @ vectors))[0]
            if step >= 6:  # the new vectors have turned into place
                change = (filled @ vectors @ vectors.T - filled) * hidden
                filled += change
                if np.linalg.norm(change) < 1e-3 * spread * np.sqrt(hidden.sum()):
                    break
        errors.append(np.sqrt(np.mean((filled - anomalies)[hidden] ** 2)))
    return min(errors)


def usable(truth, hidden):
    """Both as matrices, without the columns and rows in which nothing is left to see."""
    truth, hidden = (np.reshape(values, (len(truth), -1)) for values in (truth, hidden))
    columns = ~(np.isnan(truth).any(0) | hidden.all(0))
    rows = np.ix_(~hidden[:, columns].all(1), columns)
    return truth[rows].astype(float), hidden[rows]
