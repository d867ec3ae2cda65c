"""The peers on tables, and the floors. Each reads the store and gives the answer that is checked.

python benchmarks/peers.py NAME STORE FOLDER SCORES runs one, and saves FOLDER/answer.npy.
Each imports only what it needs, because start-up is part of the time.
"""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import zarr

COMPONENTS, FOLDS = 10, 10
APPLY_BYTES = 8 * (COMPONENTS + 2)
"""Per sample: the scores, T² and Q. The rest packs to almost nothing."""


def on_all_cores(function, items):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(function, items))


def load(store, name, dtype):
    """Chunk by chunk into the final type, on all cores: the quickest way that we found."""
    array = zarr.open_array(f"{store}/{name}", mode="r")
    out, step = np.empty(array.shape, dtype), array.chunks[0]

    def read(start):
        out[start : start + step] = array[start : start + step]

    on_all_cores(read, range(0, len(out), step))
    return out


def centred(store, dtype):
    x = load(store, "x", dtype)
    x -= x.mean(0, dtype=np.float64).astype(dtype)
    return x


def write_scores(folder, scores):
    if folder:
        chunks = (16_000, scores.shape[1])
        zarr.create_array(
            f"{folder}/scores.zarr", data=np.asarray(scores), chunks=chunks, compressors=None
        )


def sklearn_pca(store, scores, dtype, solver="auto", centre_first=False):
    from sklearn.decomposition import PCA

    x = centred(store, dtype) if centre_first else load(store, "x", dtype)
    model = PCA(COMPONENTS, svd_solver=solver, copy=False, random_state=0)
    if scores:
        write_scores(scores, model.fit_transform(x))
    else:
        model.fit(x)
    return model.explained_variance_


def sklearn_plain(store, scores):
    """As its manual has it, but in float64, which a right answer needs."""
    from sklearn.decomposition import PCA

    x = zarr.open_array(f"{store}/x", mode="r")[:].astype(np.float64)
    return PCA(COMPONENTS, random_state=0).fit(x).explained_variance_


def incremental_pca(store, scores):
    from sklearn.decomposition import IncrementalPCA

    array, model = zarr.open_array(f"{store}/x", mode="r"), IncrementalPCA(COMPONENTS)
    for start in range(0, array.shape[0], array.chunks[0]):
        model.partial_fit(array[start : start + array.chunks[0]].astype(np.float64))
    return model.explained_variance_


def dask_cov(store, scores):
    import dask.array as da
    from threadpoolctl import threadpool_limits

    x = da.from_zarr(f"{store}/x").astype(np.float64)
    with threadpool_limits(1):
        values, vectors = np.linalg.eigh(da.cov(x, rowvar=False).compute())
        if scores:
            leading = vectors[:, ::-1][:, :COMPONENTS]
            raw = (x @ leading).compute()
            write_scores(scores, raw - raw.mean(0))
    return values[::-1][:COMPONENTS]


def dask_ml_pca(store, scores):
    import dask.array as da
    from dask_ml.decomposition import PCA
    from threadpoolctl import threadpool_limits

    model = PCA(COMPONENTS, svd_solver="randomized", iterated_power=3, random_state=0)
    with threadpool_limits(1):
        return model.fit(da.from_zarr(f"{store}/x").astype(np.float64)).explained_variance_


def xeofs_eof(store, scores, **solver_kwargs):
    import xarray as xr
    from threadpoolctl import threadpool_limits
    from xeofs.single import EOF

    model = EOF(COMPONENTS, check_nans=False, random_state=0, solver_kwargs=solver_kwargs)
    x = xr.open_zarr(store).x
    x = x.assign_coords({dim: np.arange(size) for dim, size in x.sizes.items()})
    with threadpool_limits(1):
        return model.fit(x.astype(np.float64), dim="sample").explained_variance().values


def sklearn_pls(store, scores):
    from sklearn.cross_decomposition import PLSRegression

    model = PLSRegression(COMPONENTS, scale=False, tol=1e-14, copy=False)
    model.fit(load(store, "x", "f8"), load(store, "y", "f8"))
    write_scores(scores, model.x_scores_)
    return model.coef_.T


def ikpls(store, scores, algorithm, dtype):
    from ikpls.numpy import PLS

    x, y = centred(store, dtype), load(store, "y", dtype)
    model = PLS(
        algorithm,
        center_X=False,
        scale_X=False,
        scale_Y=False,
        copy=False,
        dtype=np.dtype(dtype).type,
    )
    model.fit(x, y, COMPONENTS)
    if scores:
        write_scores(scores, x @ model.R)
    return model.B[-1]


def ikpls_plain(store, scores):
    """As its manual has it: the arrays as Zarr gives them, and its own centring."""
    from ikpls.numpy import PLS

    model = PLS(2, scale_X=False, scale_Y=False)
    model.fit(*(zarr.open_array(f"{store}/{name}", mode="r")[:] for name in "xy"), COMPONENTS)
    return model.B[-1]


def ikpls_cv(store, scores, dtype):
    from ikpls.fast_cross_validation.numpy import PLS

    x, y = centred(store, dtype), load(store, "y", dtype)
    model = PLS(algorithm=2, scale_X=False, scale_Y=False, dtype=np.dtype(dtype).type)
    return ikpls_rmsecv(model, x, y)


def ikpls_rmsecv(model, x, y):
    folds = np.arange(len(x)) * FOLDS // len(x)
    squares = model.cross_validate(
        x,
        y,
        COMPONENTS,
        folds,
        lambda true, predicted: ((true - predicted) ** 2).sum(1, dtype="f8"),
        n_jobs=1,
        verbose=0,
    )
    return np.sqrt(sum(squares.values()) / len(x))


def floor(store, scores, products):
    """Decoding the store once, and `products` on each chunk. There is no answer."""
    from numcodecs import Zstd
    from threadpoolctl import threadpool_limits

    array = zarr.open_array(f"{store}/x", mode="r")

    def chunk(i):
        with open(f"{store}/x/c/{i}/0", "rb") as file:
            products(np.frombuffer(Zstd().decode(file.read()), "f4").reshape(array.chunks))

    with threadpool_limits(1):
        on_all_cores(chunk, range(array.nchunks))
    return np.zeros(0)


def _squares(chunk):
    np.dot(chunk.T, chunk)


def _write_file(folder, values):
    """A flushed file. It leaves the page cache, since reusing those pages is the quickest way."""
    with tempfile.NamedTemporaryFile(dir=folder, delete=False, buffering=0) as file:
        file.write(values)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_and_write(store, scores):
    """Decoding the store, and writing as many bytes as `apply` gives its rows."""

    def write(chunk):
        _write_file(scores, chunk.ravel()[: len(chunk) * APPLY_BYTES // 4])

    return floor(store, scores, write)


def _write(store, scores):
    """Writing as many bytes as the store holds, uncompressed."""
    source = zarr.open_array(f"{store}/x", mode="r")
    block, n = source[: source.chunks[0]], source.shape[0]
    on_all_cores(lambda start: _write_file(scores, block[: n - start]), range(0, n, len(block)))
    return np.zeros(0)


PEERS = {
    "scikit-learn PCA": partial(sklearn_pca, dtype="f4"),
    "scikit-learn PCA, float32 centred first": partial(sklearn_pca, dtype="f4", centre_first=True),
    "scikit-learn PCA, float64": partial(sklearn_pca, dtype="f8"),
    "scikit-learn PCA, float64 ARPACK": partial(sklearn_pca, dtype="f8", solver="arpack"),
    "scikit-learn PCA, float64, own loading": sklearn_plain,
    "scikit-learn IncrementalPCA": incremental_pca,
    "dask.array.cov and eigh": dask_cov,
    "dask-ml PCA": dask_ml_pca,
    "xeofs on Dask": xeofs_eof,
    "xeofs on Dask, QR iterator": partial(xeofs_eof, iterator="QR"),
    "scikit-learn PLSRegression": sklearn_pls,
    "ikpls 1": partial(ikpls, algorithm=1, dtype="f8"),
    "ikpls 1, float32": partial(ikpls, algorithm=1, dtype="f4"),
    "ikpls 2": partial(ikpls, algorithm=2, dtype="f8"),
    "ikpls 2, float32": partial(ikpls, algorithm=2, dtype="f4"),
    "ikpls 2, own loading and centring": ikpls_plain,
    "ikpls fast cross-validation": partial(ikpls_cv, dtype="f8"),
    "ikpls fast cross-validation, float32": partial(ikpls_cv, dtype="f4"),
    "floor: decoding": partial(floor, products=len),
    "floor: decoding and float32 XᵀX": partial(floor, products=_squares),
    "floor: decoding and writing": _read_and_write,
    "floor: writing": _write,
}


def run(peers):
    name, store, folder, with_scores = sys.argv[1:]
    np.save(f"{folder}/answer.npy", peers[name](store, folder if with_scores == "true" else None))


if __name__ == "__main__":
    run(PEERS)
