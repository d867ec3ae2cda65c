"""What tells the files of an archive apart: the period, the member, the level or the variable."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import xarray as xr

from latent_stream.coords.axes import TIME, kind_of, time_dims
from latent_stream.coords.times import has_time_units
from latent_stream.errors import InputError
from latent_stream.io.editing import expanded, renamed, with_label
from latent_stream.io.joining import check_alike, identity
from latent_stream.io.periods import Spans
from latent_stream.io.raster import IMAGE
from latent_stream.io.source import PIXELS, Source, default_sample_dims

_MEMBER_NAMES = ("member", "member_id", "variant_label", "realization", "ensemble", "number")
_PLACES = ("latitude", "longitude", "air_pressure", "depth", "height", "altitude", "band", *PIXELS)
_SPECTRA = ("radiation_wavelength", "wavenumber")


def sample_dim(files: Sequence[Source], sample_dims: Sequence[str] | None) -> str | None:
    """The dimension along which files follow each other: time if it counts the samples.

    It is None if no file has a sample dimension, and for images, which are joined by place.
    """
    if all(IMAGE in file.variables for file in files):
        return None
    if not sample_dims:
        named = (name for file in files for name in (*file.dataset.dims, *_scalars(file)))
        times = filter(None, map(_time_of, files))
        first = files[0].dataset
        found = next(times, "sample" if "sample" in named else None)
        return found or default_sample_dims(first, list(map(str, first.dims)), files[0].name)[0]
    kinds = {
        dim: kind_of(dim, file.variables.get(dim))
        for dim in sample_dims
        for file in files
        if dim in file.dataset.dims or dim in file.coordinates
    }
    return min(kinds, key=lambda dim: kinds[dim] != TIME, default=None)


def _time_of(file: Source) -> str | None:
    """The name of the file's time: a dimension, or else the scalar coordinate of a snapshot."""
    dims = list(map(str, file.dataset.dims))
    scalars = [n for n in _scalars(file) if kind_of(n, file.variables[n]) == TIME]
    # One forecast has a scalar `time`, and its `valid_time` lies along the steps.
    others = () if TIME in scalars else file.coordinates
    found = time_dims(dims, file.variables, others) or ("sample" not in dims and scalars)
    return min(found or (), key=lambda name: name != TIME, default=None)


def _scalars(file: Source) -> list[str]:
    return [name for name in file.coordinates if not file.variables[name].ndim]


def along(files: Sequence[Source], dim: str) -> list[Source]:
    """The files with `dim` as a dimension, also where it was a scalar or time had another name."""
    if any(_time_of(file) == dim for file in files):
        files = [
            file if dim in file.variables else renamed(file, {_time_of(file) or dim: dim})
            for file in files
        ]
    snapshots = [file for file in files if dim in _scalars(file)]
    if not snapshots:
        return list(files)
    moving = {n for f in files for n in f.coordinates if dim in f.variables[n].dims}
    for name in {name for file in snapshots for name in file.coordinates} - moving:
        is_apart = _is_place(snapshots, name) or _is_member(snapshots, name)
        is_axis = any(name in file.dataset.dims for file in snapshots)
        varies = not (is_apart or is_axis) and _count(snapshots, name) > 1
        if varies and _depends(snapshots, name, [dim]):
            moving.add(name)
    return [
        expanded(file, dim, {dim, *file.data_variables, *moving}) if dim in _scalars(file) else file
        for file in files
    ]


def _variable(files: Sequence[Source], name: str) -> xr.Variable | None:
    return next((file.variables[name] for file in files if name in file.variables), None)


def _is_member(files: Sequence[Source], name: str) -> bool:
    return name in _MEMBER_NAMES or kind_of(name, _variable(files, name)) == "realization"


def _is_place(files: Sequence[Source], name: str) -> bool:
    """Whether a coordinate says where features are, in space or in a spectrum."""
    coord = _variable(files, name)
    is_marked = coord is not None and bool({"axis", "positive"} & coord.attrs.keys())
    is_named = name in _PLACES or kind_of(name, coord) in (*_PLACES, *_SPECTRA)
    return (is_marked or is_named) and not _is_member(files, name)


def _key(file: Source, name: str) -> str | int | None:
    """What a coordinate holds, or the length of a dimension that has none."""
    return identity(file, name) if name in file.variables else file.dataset.sizes.get(name)


def _count(files: Sequence[Source], name: str) -> int:
    return len({_key(file, name) for file in files} - {None})


def _depends(files: Sequence[Source], name: str, others: Sequence[str]) -> bool:
    """Whether files that agree in all of `others` also agree in `name`."""
    keys = {tuple(_key(f, n) for n in (name, *others)) for f in files if name in f.variables}
    return len(keys) == len({key[1:] for key in keys})


def with_own_grids(files: Sequence[Source], dim: str | None) -> list[Source]:
    """The files with a coordinate renamed where it differs from one variable to another.

    CMIP's `height` is 2 m for `tas` and 10 m for `uas`. They become `height_tas` and `height_uas`.
    """
    groups = _by_variables(files, dim)
    if len(groups) == 1:
        return list(files)
    contents: dict[str, dict[str, frozenset]] = defaultdict(dict)  # by coordinate and group
    for group, own in groups.items():
        for name in {name for file in own for name in _grid_names(file, dim)}:
            if not _is_member(own, name):
                contents[name][group] = frozenset(_key(file, name) for file in own) - {None}
    names: dict[Source, dict[str, str]] = defaultdict(dict)
    for name, by_group in contents.items():
        of_samples = {c for group, c in by_group.items() if dim in groups[group][0].dataset.dims}
        for group, content in by_group.items():
            if len(set(by_group.values())) > 1 and of_samples != {content}:
                suffix = min(other for other in by_group if by_group[other] == content)
                for file in groups[group]:
                    bounds = (
                        file.variables[name].attrs.get("bounds") if name in file.variables else None
                    )
                    names[file] |= {old: f"{old}_{suffix}" for old in (name, bounds) if old}
    return [renamed(file, names[file]) for file in files]


def _grid_names(file: Source, dim: str | None) -> set[str]:
    coordinates = {name for name in file.coordinates if dim not in file.variables[name].dims}
    return (coordinates | set(map(str, file.dataset.dims))) - {dim}


def main_variables(file: Source, dim: str | None) -> list[str]:
    """The variables that a file is there for: those with the most dimensions, samples first.

    Others, such as a date as a number, may come again in the file of every variable.
    """
    ranks = {
        n: (dim in file.variables[n].dims, file.variables[n].ndim) for n in file.data_variables
    }
    return [name for name in ranks if ranks[name] == max(ranks.values())]


def _by_variables(files: Sequence[Source], dim: str | None) -> dict[str, list[Source]]:
    """The files in groups that share no main variable, each under its first variable's name."""
    mains = [set(main_variables(file, dim)) or {""} for file in files]
    groups: list[set[str]] = []
    for names in {frozenset(names) for names in mains}:
        linked = [group for group in groups if group & names]
        groups = [group for group in groups if not group & names] + [set(names).union(*linked)]
    return {min(g): [f for f, own in zip(files, mains, strict=True) if own & g] for g in groups}


def with_labels(
    files: Sequence[Source], dim: str | None, spans: Spans, sample_dims: Sequence[str]
) -> tuple[list[Source], Spans]:
    """The files with a scalar coordinate for what else tells them apart, and their spans.

    That is CMIP's `variant_label`, or for images of one place, their number from 1.
    """
    labels: dict[Source, str | int] = {}
    if all(IMAGE in file.variables for file in files):
        check_alike(files, IMAGE, PIXELS)
        name, seen = "band" if files[0].variables[IMAGE].ndim == 2 else "image", Counter[tuple]()
        for file in files:
            seen[place := tuple(_key(file, side) for side in PIXELS)] += 1
            labels[file] = seen[place]
    else:
        taken = {name for file in files for name in (*file.variables, *file.dataset.dims)}
        names = [name for name in (*sample_dims, *_MEMBER_NAMES) if name in _MEMBER_NAMES]
        name = next(name for name in names if name not in taken)
        labels = {
            file: str(file.dataset.attrs["variant_label"])
            for file in files
            if "variant_label" in file.dataset.attrs and (dim is None or dim in file.dataset.dims)
        }
    if not _differ_at_once(list(labels), labels.get, spans):
        return list(files), spans
    labelled = {f: with_label(f, name, labels[f]) if f in labels else f for f in files}
    return list(labelled.values()), {labelled[file]: span for file, span in spans.items()}


def _differ_at_once(files: Sequence[Source], key: Callable[[Source], object], spans: Spans) -> bool:
    """Whether two files of one period differ in `key`. Without spans, any two files count."""
    files = [file for file in files if key(file) is not None]
    if not spans:
        return len(set(map(key, files))) > 1
    longest = None  # of the files so far, the one that ends last
    for file in sorted(files, key=lambda file: spans[file][0]):
        if longest and spans[file][0] <= spans[longest][1] and key(file) != key(longest):
            return True
        longest = file if not longest or spans[file][1] > spans[longest][1] else longest
    return False


def stacked(
    files: Sequence[Source], dim: str | None, spans: Spans, sample_dims: Sequence[str]
) -> tuple[list[Source], list[str]]:
    """The other dimensions that the files are joined along, and the files with all of those.

    They are the coordinates that differ within one period. One that changes only from a period to
    the next is left for the check that the files share a grid.
    """
    dated = [file for file in files if dim is None or dim in file.dataset.dims]

    def priority(name: str) -> tuple:
        return (
            _size(dated, name) == 0,
            name not in sample_dims,
            name == "valid_time",
            -_count(dated, name),
        )

    joined: dict[str, set[str]] = {}  # for each dimension, the scalar coordinates along it
    for name in sorted(_differing(dated, dim, spans, sample_dims), key=priority):
        singles = [other for other in joined if _size(dated, other) <= 1]
        options = [] if _size(dated, name) else [*([other] for other in singles), singles]
        for parent in next((own for own in options if _depends(dated, name, own)), [name]):
            joined.setdefault(parent, set()).add(name)
    _refuse_undecided(dated, list(joined), dim, sample_dims)
    for name, coords in joined.items():
        files = [
            expanded(file, name, coords | _data_along(file, dim), after=dim)
            if name in _scalars(file) and (dim is None or dim in file.dataset.dims)
            else file
            for file in files
        ]
    return list(files), list(joined)


def _differing(
    files: Sequence[Source], dim: str | None, spans: Spans, sample_dims: Sequence[str]
) -> Iterator[str]:
    """The scalars and axes that differ within a period.

    Samples that are not dates may share labels by chance, so only a member or a place then counts.
    """
    labels = _variable(files, str(dim))
    is_timed = dim is None or (labels is not None and has_time_units(labels.attrs))
    for name in dict.fromkeys(name for file in files for name in file.coordinates if name != dim):
        dims = {file.variables[name].dims for file in files if name in file.variables}
        is_known = name in sample_dims or _is_member(files, name) or _is_place(files, name)
        may_join = dims <= {(), (name,)} and (is_timed or is_known)
        if may_join and _differ_at_once(files, partial(_key, name=name), spans):
            yield name


def _size(files: Sequence[Source], dim: str) -> int:
    """The greatest length of a dimension in any file. It is 0 for a scalar coordinate."""
    return max(file.dataset.sizes.get(dim, 0) for file in files)


def _data_along(file: Source, dim: str | None) -> set[str]:
    return {name for name in file.data_variables if dim is None or dim in file.variables[name].dims}


def _refuse_undecided(
    files: Sequence[Source], joined: Sequence[str], dim: str | None, sample_dims: Sequence[str]
) -> None:
    """Members may be more samples or more features, and the user has to say which."""
    undecided = [name for name in joined if not _is_place(files, name)]
    if undecided and not sample_dims:
        usual = [dim] if dim else list(PIXELS)
        pooled = usual + undecided if dim else undecided + usual
        raise InputError(
            f"The files differ in '{undecided[0]}', which could count samples or features. To pool "
            f"them as samples, set x.sample_dims = {json.dumps(pooled)}. To have them side by side "
            f"as features, or to select one, set x.sample_dims = {json.dumps(usual)}."
        )
