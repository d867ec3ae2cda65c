"""The settings of a job: their names, defaults and checks.

The tables of docs/config.md are made from the docstrings and descriptions in this package.
"""

from latent_stream.config.base import Section
from latent_stream.config.data import Companion, Mask, Variables, X, Y
from latent_stream.config.job import (
    Apply,
    BaselineSource,
    Compute,
    Config,
    Limits,
    Notify,
    Output,
    Schedule,
)
from latent_stream.config.model import (
    METHODS,
    Groups,
    Method,
    Model,
    Significance,
    Solver,
    Validation,
)
from latent_stream.config.steps import (
    Baseline,
    Climatology,
    Detrend,
    Lag,
    Log,
    Savgol,
    Scatter,
    Step,
)

__all__ = [
    "METHODS",
    "Apply",
    "Baseline",
    "BaselineSource",
    "Climatology",
    "Companion",
    "Compute",
    "Config",
    "Detrend",
    "Groups",
    "Lag",
    "Limits",
    "Log",
    "Mask",
    "Method",
    "Model",
    "Notify",
    "Output",
    "Savgol",
    "Scatter",
    "Schedule",
    "Section",
    "Significance",
    "Solver",
    "Step",
    "Validation",
    "Variables",
    "X",
    "Y",
]
