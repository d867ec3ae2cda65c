"""The reference pages agree with the code. Run this file as a script to rewrite their tables."""

import json
import re
import tomllib
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
import xarray as xr
from fitting import fit_store, header, load, save
from grids import grid, series

from latent_stream import config
from latent_stream.cli import main
from latent_stream.config_file import check_config
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.reconstruct import run_reconstruct
from latent_stream.model.catalogue import VARIABLES

DOCS = Path(__file__).parents[1] / "docs"


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def choices(field):
    options = (field.annotation, *get_args(field.annotation))
    return [
        word for option in options if get_origin(option) is Literal for word in get_args(option)
    ]


def setting(field):
    """Its default and its meaning."""
    default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
    words = ", ".join(f"`{word}`" for word in choices(field))
    meaning = (
        f"{field.description} One of {words}." if len(choices(field)) > 1 else field.description
    )
    return default.replace("`null`", "unset"), meaning


def keys():
    sections = {name: getattr(config, name.capitalize()) for name in config.Config.model_fields}
    rows = [
        (f"`{name}.{key}`", *setting(field))
        for name, section in sections.items()
        for key, field in section.model_fields.items()
    ]
    return table(("Key", "Default", "Meaning"), rows)


def steps():
    rows = []
    for step in get_args(get_args(config.Step)[0]):
        fields = dict(step.model_fields)
        rows.append(
            (", ".join(f"`{n}`" for n in choices(fields.pop("step"))), "", "", step.__doc__)
        )
        rows += [("", f"`{f.alias or key}`", *setting(f)) for key, f in fields.items()]
    return table(("Step", "Key", "Default", "Meaning"), rows)


def variables():
    rows = [(f"`{name}`", ", ".join(dims), meaning) for name, (dims, meaning) in VARIABLES.items()]
    return table(("Variable", "Dimensions", "Meaning"), rows)


PAGES = {"config.md": (keys, steps), "results.md": (variables,)}


def refreshed(page):
    text = (DOCS / page).read_text("utf-8")
    for make in PAGES[page]:
        opening, closing = f"<!-- {make.__name__} -->\n", f"<!-- /{make.__name__} -->"
        text = text[: text.index(opening)] + opening + make() + text[text.index(closing) :]
    return text


@pytest.mark.parametrize("page", PAGES)
def test_tables_are_current(page):
    remedy = "Run: python tests/test_reference_pages.py"
    assert (DOCS / page).read_text("utf-8") == refreshed(page), remedy


def test_the_example_config_is_valid():
    example = re.search(r"```toml\n(.*?)```", (DOCS / "config.md").read_text("utf-8"), re.DOTALL)
    assert check_config(tomllib.loads(example[1])).model.method == "pls"


def test_every_header_key_is_explained(tmp_path):
    source = save(xr.merge([grid(), series(grid())]), tmp_path / "in")
    model, scores, rebuilt = (str(tmp_path / name) for name in "abc")
    settings = {"method": "pls", "n_components": 2}
    resampling = {"validation": {"folds": 3}, "significance": {"permutations": 9}}
    fit_store(source, model, y={"variables": "soi"}, model=settings, **resampling)
    run_apply(model, source, scores, y=source)
    run_reconstruct(model, rebuilt)
    written = {key for path in (model, scores, rebuilt) for key in header(load(path))}
    first = header(load(model))["run_id"]
    fit_store(source, model, x={"variables": "sst"})
    assert main(["history", model, "--restore", first]) == 0
    written |= set(header(load(model)))
    section = (DOCS / "results.md").read_text("utf-8").partition("## Header")[2]
    first_cells = " ".join(re.findall(r"^\|([^|]*)\|", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == written


def test_every_command_is_listed(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    commands = re.findall(r"^    (\w+)\s", capsys.readouterr().out, re.MULTILINE)
    page = (DOCS / "commands.md").read_text("utf-8")
    assert re.findall(r"^\| `([a-z]+) ", page, re.MULTILINE) == commands


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(refreshed(name), "utf-8")
