"""The Python interface, each use in a process of its own.

python benchmarks/from_python.py fit --set=KEY=VALUE ... fits an estimator on the store.
python benchmarks/from_python.py job --set=KEY=VALUE ... runs `latent_stream.fit`.
python benchmarks/from_python.py importing FILE STORE [INDEX] runs `import_files`.
python benchmarks/from_python.py report RESULT FILE runs `write_report`.
python benchmarks/from_python.py empty-flow runs a flow of six empty tasks, on Prefect's own server.
python benchmarks/from_python.py containers STORE FILE times the methods on each kind of input.
python benchmarks/from_python.py small STORE FILE times repeated fits of a small table.
"""

import statistics
import sys
import timeit
from functools import partial
from pathlib import Path

import latent_stream


def fit(*options):
    from latent_stream.config_file import load_config
    from latent_stream.estimators.settings import arguments_of

    config = load_config(None, [option.removeprefix("--set=") for option in options])
    estimator = getattr(latent_stream, config.model.method.upper())()
    resources = {"memory": config.compute.memory, "threads": config.compute.threads}
    estimator.set_params(**arguments_of(config, estimator.get_params()) | resources)
    estimator.fit(config.x.store)


def job(*options):
    latent_stream.fit(None, [option.removeprefix("--set=") for option in options])


def importing(file, store, *index):
    from latent_stream.importing.files import import_files

    import_files(file, store, index=index)


def report(result, file):
    from latent_stream.report import write_report

    write_report(result, file)


def empty_flow():
    from prefect import flow, task

    stage = task(lambda: None, name="stage")
    flow(lambda: [stage() for _ in range(6)], name="empty")()


def containers(store, file):
    import numpy as np
    import pandas as pd
    import xarray as xr

    lazy = xr.open_zarr(store)[["x", "y"]].drop_vars("time")
    loaded = lazy.compute()
    inputs = {
        "NumPy": (loaded.x.values, loaded.y.values),
        "pandas": (pd.DataFrame(loaded.x.values), pd.DataFrame(loaded.y.values)),
        "xarray in memory": (loaded.x, loaded.y),
        "xarray on Dask": (lazy.x, lazy.y),
        "Dask": (lazy.x.data, lazy.y.data),
    }

    def seconds(call):
        return f"{min(timeit.repeat(call, number=1, repeat=3)):.2f}"

    def row(name, x, y):
        model = latent_stream.PLS(10, scores=False).fit(x, y)
        scores = model.transform(x)
        scores = scores.compute() if hasattr(scores, "compute") else scores
        calls = (
            lambda: model.fit(x, y),
            lambda: np.asarray(model.transform(x)),
            lambda: np.asarray(model.predict(x)),
            lambda: np.asarray(model.monitor(x)["q"]),
            lambda: model.score(x, y),
            lambda: np.asarray(model.inverse_transform(scores)),
        )
        return f"| {name} | {' | '.join(map(seconds, calls))} |"

    Path(file).write_text("\n".join(row(name, *pair) for name, pair in inputs.items()))


def small(store, file):
    import zarr

    x, y = (zarr.open_array(f"{store}/{name}")[:] for name in "xy")
    times = []
    for name in ("PCA", "PLS"):
        call = partial(getattr(latent_stream, name)(10).fit, x, y)
        median = statistics.median(timeit.repeat(call, number=1, repeat=51))
        times.append(f"{name} {1000 * median:.1f} ms")
    Path(file).write_text(f"Median of 51 fits: {', '.join(times)}.")


if __name__ == "__main__":
    uses = fit, job, importing, report, empty_flow, containers, small
    {use.__name__.replace("_", "-"): use for use in uses}[sys.argv[1]](*sys.argv[2:])
