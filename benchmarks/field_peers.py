"""The peers on fields. They are run as those of peers.py are.

STORE is a Zarr store, on disk or on S3, or a glob of NetCDF files.
"""

import time
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from peers import COMPONENTS, ikpls_rmsecv, load, on_all_cores, run, write_scores

REPLICATES, TIMED_REPLICATES = 200, 2


def opened(store):
    import xarray as xr

    return xr.open_mfdataset(store, chunks={"time": -1}) if "*" in store else xr.open_zarr(store)


def ocean_of_files(store, dtype):
    data = opened(store)
    x = data.x.values.reshape(data.sizes["time"], -1)
    return x.compress(~np.isnan(x[0]), axis=1).astype(dtype), data.time.dt.month.values


def ocean(store, dtype):
    """The ocean's cells, read chunk by chunk on all cores into the final type, and the months."""
    if "*" in store:
        return ocean_of_files(store, dtype)
    array, days = (zarr.open_array(f"{store}/{name}", mode="r") for name in ("x", "time"))
    kept, step = ~np.isnan(array[0].ravel()), array.chunks[0]
    out = np.empty((array.shape[0], kept.sum()), dtype)

    def read(start):
        block = array[start : start + step]
        out[start : start + step] = block.reshape(len(block), -1).compress(kept, axis=1)

    on_all_cores(read, range(0, len(out), step))
    dates = np.datetime64("2000-01-01") + days[:]
    return out, dates.astype("M8[M]").astype(int) % 12 + 1


def sklearn_eofs(store, scores, dtype, solver):
    from sklearn.decomposition import PCA

    x, months = ocean(store, dtype)

    def subtract_mean(month):
        rows = [x[i] for i in np.flatnonzero(months == month)]
        mean = (sum(rows, np.zeros(x.shape[1])) / len(rows)).astype(dtype)
        for row in rows:
            row -= mean

    on_all_cores(subtract_mean, range(1, 13))
    model = PCA(COMPONENTS, svd_solver=solver, copy=False, random_state=0)
    write_scores(scores, model.fit_transform(x))
    return model.explained_variance_


def anomalies(store, in_memory=True):
    x = opened(store).x
    by_month = (x.load() if in_memory else x).astype(np.float64).groupby("time.month")
    return (by_month - by_month.mean()).drop_vars("month")


def xeofs_model(store, in_memory=True):
    from threadpoolctl import threadpool_limits
    from xeofs.single import EOF

    with threadpool_limits(None if in_memory else 1):
        return EOF(COMPONENTS, random_state=0).fit(anomalies(store, in_memory), dim="time")


def xeofs_eofs(store, scores, in_memory):
    model = xeofs_model(store, in_memory)
    write_scores(scores, model.scores().transpose("time", ...))
    return model.explained_variance().values


def xeofs_bootstrap(store, scores):
    """Each replicate is a whole fit. A few are run, and compare.py adds the time of the rest."""
    from xeofs.validation import EOFBootstrapper

    model, began = xeofs_model(store), time.perf_counter()
    EOFBootstrapper(TIMED_REPLICATES, seed=0).fit(model)
    each = (time.perf_counter() - began) / TIMED_REPLICATES
    Path(scores, "seconds_left.txt").write_text(str(each * (REPLICATES - TIMED_REPLICATES)))
    return model.explained_variance().values


def xeofs_mca(store, scores):
    from xeofs.cross import MCA

    fields = anomalies(store), anomalies(str(Path(store).with_stem("partner")))
    model = MCA(COMPONENTS, random_state=0).fit(*fields, dim="time")
    return model.data["singular_values"].values


def ikpls_cv(store, scores, dtype):
    """Its fast cross-validation needs XᵀX, which a field's 80,000 columns rule out."""
    from ikpls.numpy import PLS

    x, _ = ocean(store, dtype)
    x -= x.mean(0, dtype=np.float64).astype(dtype)
    model = PLS(1, scale_X=False, scale_Y=False, copy=False, dtype=np.dtype(dtype).type)
    return ikpls_rmsecv(model, x, load(store, "y", dtype))


PEERS = {
    "scikit-learn ARPACK, float32": partial(sklearn_eofs, dtype="f4", solver="arpack"),
    "scikit-learn ARPACK": partial(sklearn_eofs, dtype="f8", solver="arpack"),
    "scikit-learn randomized": partial(sklearn_eofs, dtype="f8", solver="randomized"),
    "xeofs in memory": partial(xeofs_eofs, in_memory=True),
    "xeofs on Dask": partial(xeofs_eofs, in_memory=False),
    "xeofs bootstrap, extrapolated": xeofs_bootstrap,
    "xeofs MCA": xeofs_mca,
    "ikpls 1": partial(ikpls_cv, dtype="f8"),
    "ikpls 1, float32": partial(ikpls_cv, dtype="f4"),
}

if __name__ == "__main__":
    run(PEERS)
