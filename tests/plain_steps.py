"""The preprocessing steps in their plain xarray, NumPy or SciPy form, and data for them."""

import fitting
import numpy as np
import pandas as pd
import xarray as xr
from numpy.polynomial import Polynomial
from scipy.signal import savgol_filter


def spectra(n, p, frequency="11D"):
    values = (
        fitting.planted(n, p, noise=0.5) + 9 * np.sin(np.arange(p) / 3) + np.arange(n)[:, None] / 9
    )
    coords = {"time": pd.date_range("2001", periods=n, freq=frequency), "band": np.arange(p) * 2.0}
    return xr.DataArray(values, coords, name="x")


def plain(step, x, train):
    """`x` after a step that learned from `train`."""
    match step["step"]:
        case "climatology":
            by = f"time.{step.get('by', 'month')}"
            return x.groupby(by) - train.groupby(by).mean()
        case "detrend":
            return x - xr.polyval(x.time, train.polyfit("time", 1).polyfit_coefficients)
        case "snv":
            return (x - x.mean("band")) / x.std("band", ddof=1)
        case "log":
            return np.log10(x + step.get("offset", 0))
        case "baseline":
            t, degree = x.band.values, step.get("degree", 2)
            lines = [Polynomial.fit(t[r == r], r[r == r], degree)(t) for r in x.values]
            return x - np.array(lines)
        case "msc":
            reference, rows = train.mean("time").values, x.values
            lines = np.array([np.polyfit(reference[r == r], r[r == r], 1) for r in rows])
            return x.copy(data=(rows - lines[:, 1:]) / lines[:, :1])
    return x.copy(data=savgol_filter(x, step["window"], step["polyorder"], step["deriv"]))


def plain_chain(steps, x, train):
    for step in steps:
        x, train = plain(step, x, train), plain(step, train, train)
    return x.values


MONTH = {"step": "climatology", "by": "month"}
DETREND, SNV, MSC = ({"step": name} for name in ("detrend", "snv", "msc"))
SAVGOL = {"step": "savgol", "window": 7, "polyorder": 3, "deriv": 1}
CHAINS = [[MONTH], [DETREND], [SNV], [MSC], [SAVGOL], [MONTH, DETREND], [SAVGOL, MSC, DETREND]]


def names(steps):
    return "-".join(step["step"] for step in steps)
