"""Projections, coastlines and hatching lie where they should on the globe."""

import numpy as np
import pyproj
import pytest
import xarray as xr
from matplotlib.backends.backend_agg import FigureCanvasAgg

from latent_stream import PCA
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.report import figures
from latent_stream.report.fields import Panel, draw_fields
from latent_stream.report.globe import Azimuthal
from latent_stream.report.maps import map_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def regular(lat, lon):
    coords = {"lat": xr.Variable("lat", lat), "lon": xr.Variable("lon", lon)}
    return Coordinates({"lat": len(lat), "lon": len(lon)}, coords)


def curvilinear(north, east):
    coords = {"lat": xr.Variable(("j", "i"), north), "lon": xr.Variable(("j", "i"), east)}
    return Coordinates(dict(zip("ji", north.shape, strict=True)), coords)


def drawn(coordinates, values=1.0, hatched=None):
    values = xr.Variable(coordinates.dims, np.ones(coordinates.shape) * values)
    hatched = None if hatched is None else xr.Variable(coordinates.dims, hatched)
    return draw_fields(coordinates, [Panel("", values, hatched=hatched)]).axes[0]


def artist(ax, gid):
    return next(child for child in ax.get_children() if child.get_gid() == gid)


def lambert(view):
    return pyproj.Proj(proj="laea", lat_0=view.north, lon_0=view.east, R=1)


@pytest.mark.parametrize("centre", [(90, 0), (-90, 0), (52, -20), (-35, 170)])
def test_the_projection_is_that_of_proj(centre):
    view = Azimuthal(*centre)
    north, east = np.sign(centre[0]) * np.array([5, 40, 80.0]), centre[1] + np.array([-70, 10, 150])
    np.testing.assert_allclose(view.project(north, east), lambert(view)(east, north), atol=1e-9)


@pytest.mark.parametrize(
    ("lat", "lon", "centre"),
    [
        ((20, 90), (0, 355), (90, 0)),
        ((-90, -50), (-180, 175), (-90, 0)),
        ((20, 90), (-80, 40), (60, -20)),
        ((-90, 90), (0, 355), None),
        ((-30, 30), (0, 355), None),
        ((50, 60), (-10, 5), None),
    ],
)
def test_only_polar_grids_are_projected(lat, lon, centre):
    view = map_of(regular(*(np.arange(low, high + 1, 5.0) for low, high in (lat, lon)))).view
    assert (
        view is None if centre is None else (view.north, view.east) == pytest.approx(centre, abs=2)
    )


@pytest.mark.parametrize("lat", [(-60, 60), (-85, -40)])
def test_cape_horn_is_on_the_coast(lat):
    coordinates = regular(np.linspace(*lat, 10), np.arange(0, 360, 10.0))
    view = map_of(coordinates).view
    cape = lambert(view)(-67.3, -55.9) if view else (360 - 67.3, -55.9)
    distances = np.linalg.norm(artist(drawn(coordinates), "coastlines").get_xydata() - cape, axis=1)
    assert np.nanmin(distances) < (np.radians(0.3) if view else 0.3)


def test_a_global_grid_with_a_seam_shows_each_cell_at_its_place():
    j, i = np.indices((15, 36))
    north, east = 10.0 * j - 70, (80 + 10.0 * i + 2 * j + 180) % 360 - 180
    ax = drawn(curvilinear(north, east), np.where((j == 10) & (i == 20), 1, -1))
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1, : int(ax.bbox.x1), :3].astype(int)
    red = np.argwhere(np.abs(pixels - [103, 0, 31]).sum(-1) < 12)[:, ::-1]
    places = ax.transData.inverted().transform(red)
    assert np.abs(places - [-60, 30]).max() < 8


def test_hatching_covers_the_chosen_cells_that_have_values():
    values, chosen = np.ones((3, 4)), np.zeros((3, 4), bool)
    values[2, 3], chosen[2, 3], chosen[0, 1] = np.nan, True, True
    ax = drawn(regular(np.array([60.0, 50, 40]), np.arange(0, 40, 10.0)), values, chosen)
    np.testing.assert_allclose(
        artist(ax, "hatching").get_path().get_extents().extents, [5, 55, 15, 65]
    )


def test_stations_and_bars_are_marked_too():
    chosen = np.array([False, True, False])
    places = {"lat": xr.Variable("s", [10.0, 30, 20]), "lon": xr.Variable("s", [5.0, 0, 40])}
    ax = drawn(Coordinates({"s": 3}, places), hatched=chosen)
    assert artist(ax, "hatching").get_offsets().tolist() == [[0, 30]]
    ax = drawn(Coordinates({"s": 3}, {}), hatched=chosen)
    assert [bar.get_center()[0] for bar in ax.patches if bar.get_hatch()] == [1]


def test_loadings_within_two_bootstrap_errors_of_zero_are_hatched():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(80, 8)) + np.outer(rng.normal(size=80), [3, 3, 3, 0, 0, 0, 0, 0])
    result = PCA(1, bootstrap=50).fit(values).result_
    bars = [bar for bar in figures(result)["loadings"].axes[0].patches if bar.get_hatch()]
    unsure = np.flatnonzero(abs(result.loadings) < 2 * result.loadings_se)
    assert [round(bar.get_center()[0]) for bar in bars] == unsure.tolist()
    assert len(unsure) >= 3 <= unsure.min()
