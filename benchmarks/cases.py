"""The cases of compare.py: our job, what it races, and the targets."""

from dataclasses import dataclass, field, replace

from measure import STORES


@dataclass(frozen=True)
class Peers:
    """We should be `target` times as quick as the quickest of these that is right."""

    target: float
    names: tuple[str, ...]
    script: str = "peers.py"


@dataclass(frozen=True)
class Floor:
    """We should take at most `target` times as long as this floor of peers.py."""

    target: float
    name: str


@dataclass(frozen=True)
class OneFit:
    """We should take at most `target` times as long as our own fit without the setting `key`."""

    target: float | None
    key: str


@dataclass(frozen=True)
class Case:
    store: str
    answer: str | None
    """The key of the exact answer in the store's .npz file."""
    settings: dict = field(default_factory=dict)
    rivals: tuple[Peers | Floor | OneFit, ...] = ()
    command: str = "fit"
    source: str = "cached"
    """Zarr in the page cache, or "cold" for Zarr on the disk, or "netcdf" or "s3"."""


def steps(*tables, side="x"):
    return {f"{side}__preprocess": f"[{', '.join(f'{{ {table} }}' for table in tables)}]"}


def settings_for(store, output, settings):
    defaults = {"x__store": store, "x__variables": "x", "x__sample_dims": "sample"}
    defaults |= {"compute__memory": "1GiB", "output__scores": "false", "output__store": output}
    return defaults | settings


PLS = {"model__method": "pls", "y__variables": "y"}
PCR = PLS | {"model__method": "pcr"}
SCORES = {"output__scores": "true"}
FOLDS = {"validation__folds": 10}
AMPLE = {"compute__memory": "4GiB"}
"""About the peak memory of the peers on the wide store."""
MONTHLY = 'step = "climatology", by = "month"'
FIELD = SCORES | {"x__sample_dims": "time"}
ANOMALIES = FIELD | steps(MONTHLY)
MCA = {"model__method": "mca", "y__store": STORES / "partner.zarr", "y__variables": "x"}


def on_field(target, *names):
    return Peers(target, names, "field_peers.py")


# Within each group the peers are listed with the likely quickest first, which saves time.
TUNED_PCA = (
    "scikit-learn PCA, float32 centred first",
    "scikit-learn PCA",
    "scikit-learn PCA, float64",
)
LARGE_PCA = (*TUNED_PCA, "scikit-learn PCA, float64 ARPACK")
OUT_OF_CORE = ("dask-ml PCA", "xeofs on Dask", "scikit-learn IncrementalPCA")
PLAIN_PCA = ("scikit-learn PCA, float64, own loading", "dask.array.cov and eigh", *OUT_OF_CORE)
PLAIN_PLS = ("ikpls 2, own loading and centring", "scikit-learn PLSRegression")
IKPLS_1, IKPLS_2 = ("ikpls 1, float32", "ikpls 1"), ("ikpls 2, float32", "ikpls 2")
FAST_CV = ("ikpls fast cross-validation, float32", "ikpls fast cross-validation")
ARPACK = ("scikit-learn ARPACK, float32", "scikit-learn ARPACK")
PRODUCT = Floor(1.3, "floor: decoding and float32 XᵀX")
WITHOUT_FOLDS = OneFit(1.5, "validation__folds")
EOFS = Case("field", "pca", ANOMALIES, (on_field(2, *ARPACK),))

CASES = {
    "eofs": replace(
        EOFS,
        rivals=(
            on_field(2, *ARPACK, "scikit-learn randomized", "xeofs in memory"),
            on_field(10, "xeofs on Dask"),
        ),
    ),
    "field-pls-cv": Case(
        "field", "cv", FIELD | PLS | FOLDS, (on_field(3, *IKPLS_1), WITHOUT_FOLDS)
    ),
    "field-pcr-cv": Case("field", "pcr", ANOMALIES | PCR | FOLDS, (WITHOUT_FOLDS,)),
    "field-pcr-cv-trend": Case(
        "field",
        "pcr-trend",
        FIELD | steps(MONTHLY, 'step = "detrend"') | PCR | FOLDS,
        (WITHOUT_FOLDS,),
    ),
    "field-pcr-cv-std": Case(
        "field",
        "pcr-std",
        ANOMALIES | PCR | FOLDS | {"x__scale": "std"},
        (replace(WITHOUT_FOLDS, target=None),),
    ),
    "mca": Case(
        "field", "mca", ANOMALIES | MCA | steps(MONTHLY, side="y"), (on_field(3, "xeofs MCA"),)
    ),
    "bootstrap": Case(
        "field",
        "pca",
        ANOMALIES | {"significance__bootstrap": 200},
        (OneFit(3, "significance__bootstrap"), on_field(30, "xeofs bootstrap, extrapolated")),
    ),
    "eofs-long": replace(EOFS, store="field-long"),
    "eofs-tiles": replace(EOFS, store="field-tiles"),
    "eofs-netcdf": replace(EOFS, store="field-short", source="netcdf"),
    "eofs-s3": replace(EOFS, store="field-short", source="s3"),
    "wide-pca": Case("wide", "pca", {}, (Peers(1.5, LARGE_PCA),)),
    "wide-pca-ample": Case("wide", "pca", AMPLE, (Peers(2, LARGE_PCA),)),
    "wide-pls": Case("wide", "pls", PLS, (Peers(1.5, IKPLS_1),)),
    "wide-pls-ample": Case("wide", "pls", PLS | AMPLE, (Peers(2, IKPLS_1),)),
    "square-pca": Case("square", "pca", {}, (Peers(2, LARGE_PCA),)),
    "square-pls": Case("square", "pls", PLS, (Peers(2, IKPLS_1),)),
    "square-slow-pca": Case("square-slow", "pca", {}, (Peers(2, LARGE_PCA),)),
    "tall-pca": Case("tall", "pca", {}, (Peers(2, TUNED_PCA), Peers(3, PLAIN_PCA), PRODUCT)),
    "tall-pls": Case(
        "tall", "pls", PLS, (Peers(2, (*IKPLS_2, *IKPLS_1)), Peers(3, PLAIN_PLS), PRODUCT)
    ),
    "tall-pls-cv": Case("tall", "cv", PLS | FOLDS, (Peers(4, FAST_CV),)),
    "tall-pca-scores": Case("tall", "pca", SCORES, (Peers(1.5, TUNED_PCA),)),
    "tall-pls-scores": Case("tall", "pls", PLS | SCORES, (Peers(1.5, (*IKPLS_2, *IKPLS_1)),)),
    "apply": Case("tall", None, SCORES, (Floor(1.5, "floor: decoding and writing"),), "apply"),
    "reconstruct": Case("tall", None, SCORES, (Floor(1.5, "floor: writing"),), "reconstruct"),
    "beyond-ram": Case("beyond-ram", "pca", {}, (Peers(3, OUT_OF_CORE),), source="cold"),
}
