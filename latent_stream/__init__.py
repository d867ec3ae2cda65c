"""PCA, PCR and NIPALS PLS on labelled arrays larger than memory.

Each name is imported when it is first used, so that importing the package costs nothing.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from latent_stream.errors import InputError
from latent_stream.version import VERSION

__version__ = VERSION
__all__ = ["CCA", "MCA", "PCA", "PCR", "PLS", "PLSDA", "InputError", "__version__"]
__all__ += ["export", "fit", "load"]

# An installed package holds `flows`. In a checkout, that folder lies beside the package.
if not os.path.isdir(os.path.join(__path__[0], "flows")):
    __path__.append(os.path.dirname(__path__[0]))

if TYPE_CHECKING:
    from latent_stream.estimators.job import fit
    from latent_stream.estimators.loading import load
    from latent_stream.estimators.paired import CCA, MCA
    from latent_stream.estimators.pca import PCA
    from latent_stream.estimators.supervised import PCR, PLS, PLSDA
    from latent_stream.jobs.export import export
else:
    _HOMES = {"fit": "job", "load": "loading", "PCA": "pca", "MCA": "paired", "CCA": "paired"}
    _HOMES |= dict.fromkeys(("PCR", "PLS", "PLSDA"), "supervised")
    _HOMES = {name: f"estimators.{home}" for name, home in _HOMES.items()}
    _HOMES["export"] = "jobs.export"

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
