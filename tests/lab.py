"""Lab values that are off the grid, and how pandas pairs them with samples."""

import numpy as np
import pandas as pd
import xarray as xr


def off_the_grid(lab, seed=0, reach=400):
    """The lab values, each stamped up to `reach` seconds from its sample, in any order."""
    offsets = np.random.default_rng(seed).integers(-reach, reach, len(lab)).astype("m8[s]")
    return lab.set_axis(lab.index + offsets).rename_axis("time").sample(frac=1, random_state=seed)


def as_array(table):
    return xr.DataArray(table, dims=["time", "tag"][: table.ndim], name=f"rank{table.ndim}")


def by_merge_asof(samples, lab, tolerance):
    """The value for each sample: of those that pandas gives to it, the nearest."""
    left = pd.DataFrame({"stamp": lab.index.as_unit("ns"), "value": lab.values})
    merged = pd.merge_asof(
        left.sort_values("stamp"),
        pd.DataFrame({"sample": samples.as_unit("ns").sort_values()}),
        left_on="stamp",
        right_on="sample",
        direction="nearest",
        tolerance=pd.Timedelta(tolerance),
    ).dropna()
    merged["distance"] = abs(merged.stamp - merged["sample"])
    nearest = merged.sort_values(["distance", "stamp"]).drop_duplicates("sample")
    return nearest.set_index("sample").value.reindex(samples)
