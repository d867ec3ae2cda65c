"""Longitude as a circle, several ranges, `exclude` and `mask`, in a fit and in new data."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import fit, fit_store, header, load, planted, save
from grids import assert_pca, command, grid, least_squares, matrix, series, small_blocks  # noqa: F401
from scipy.signal import savgol_filter

import latent_stream
from latent_stream import PCA, PLS
from latent_stream.config_file import stored_config
from latent_stream.errors import InputError
from latent_stream.model.fitted import read_model

ATLANTIC = [280, 300, 320, 340, 0, 20, 40]


def globe(lon=range(0, 360, 20)):
    return grid(lat=2, lon=len(lon)).assign_coords(lon=np.array(lon, "f4"))


def ocean():
    """A curvilinear grid that closes round the globe, with no labels on its dimensions."""
    j, i = np.indices((5, 12))
    north, east = 15.0 * j - 30 + i % 3, (30.0 * i + 2 * j + 180) % 360 - 180
    data = grid(lat=5, lon=12).drop_vars(["lat", "lon"]).rename(lat="j", lon="i")
    return data.assign_coords(nav_lat=(("j", "i"), north), nav_lon=(("j", "i"), east))


def spectra(n=20, p=40):
    coords = {"sample": [f"G{i:03}" for i in range(n)], "wavelength": 1000 + 2.0 * np.arange(p)}
    return xr.DataArray(planted(n, p), coords, ("sample", "wavelength"), "nir")


def assert_same_scores(model, new):
    np.testing.assert_allclose(model.transform(new), model.result_.scores, atol=1e-9)


@pytest.mark.parametrize(
    ("lon", "choice", "taken"),
    [
        (range(0, 360, 20), slice(-80, 40), ATLANTIC),
        (range(0, 360, 20), slice(280, 40), ATLANTIC),
        (range(0, 361, 20), slice(-80, 40), ATLANTIC),
        (range(340, -1, -20), slice(280, 400), ATLANTIC[::-1]),
        (range(0, 360, 20), [slice(0, 40), slice(-80, -20)], ATLANTIC),
        (range(0, 360, 20), slice(0, 360), range(0, 360, 20)),
        (range(0, 360, 20), slice(-180, 180), range(0, 360, 20)),
        (range(0, 360, 20), [-80, 20], [20, 280]),
        (range(-180, 180, 20), slice(140, 220), [140, 160, -180, -160, -140]),
        (range(-180, 180, 20), slice(-40, None), range(-40, 180, 20)),
        ([0.1, 100.1, 200.1, 300.1], slice(-59.9, 0.1), np.float32([300.1, 0.1])),
    ],
)
def test_longitude_is_a_circle(lon, choice, taken):
    data = globe(lon)
    result = fit(data.rename(lon="longitude"), x={"select": {"lon": choice}}, n_components=2)
    np.testing.assert_array_equal(result.longitude, taken)
    assert_pca(result, data.sel(lon=list(taken)))


def test_a_box_across_the_seam_is_read_across_chunks(tmp_path, solver, small_blocks):  # noqa: F811
    store = save(globe(), tmp_path / "in", {"time": 7, "lon": 4})
    result = fit(store, x={"exclude": {"lon": slice(60, 260)}}, n_components=2, solver=solver)
    xr.testing.assert_allclose(result.x_mean, globe().sel(lon=ATLANTIC).mean("time"))
    assert_pca(result, globe().sel(lon=ATLANTIC))


def test_a_box_on_a_curvilinear_grid(tmp_path, solver, small_blocks):  # noqa: F811
    data = ocean()
    inside = ((data.nav_lon >= -80) & (data.nav_lon <= 36) & (data.nav_lat > -20)).values
    select = {"lon": slice(280, 36), "lat": slice(-20, None)}
    store = save(data, tmp_path / "in", {"time": 7, "i": 5})
    model = PCA(2, select=select, solver=solver).fit(store)
    assert_pca(model.result_, data.values[:, inside])
    assert model.result_.i_position.values.tolist() == [10, 11, 0, 1]
    assert int(model.result_.x_mean.count()) == inside.sum()
    other = data.rename(j="y", i="x", nav_lon="longitude").transpose("x", "time", "y")
    assert_same_scores(model, other.assign_coords(longitude=other.longitude % 360))
    with pytest.raises(InputError, match="'nav_lon' of 'sst' is not the model's"):
        model.transform(data.roll(i=3, roll_coords=True))


def test_stations_are_selected_by_their_coordinates():
    data = spectra(p=6).drop_vars("wavelength").rename(wavelength="station")
    data = data.assign_coords(lon=("station", [350.0, 10, 170, 5, 200, 339]))
    model = PCA(2, select={"lon": slice(-20, 20)}).fit(data)
    assert_pca(model.result_, data[:, [0, 1, 3]])
    assert_same_scores(model, data)
    assert_same_scores(model, data[:, [0, 1, 3]])


def test_outliers_and_a_band_are_left_out_by_one_line_each(command, tmp_path):  # noqa: F811
    data = spectra()
    kept = data.drop_sel(sample=["G003", "G015"]).drop_isel(wavelength=range(10, 16))
    xr.merge([data, series(data, "fat")]).to_netcdf(tmp_path / "in.nc")
    (tmp_path / "job.toml").write_text(
        'x.store = "in.nc"\ny.variables = "fat"\noutput.store = "model"\n'
        'x.exclude.sample = ["G003", "G015"]\nmodel = { method = "pls", n_components = 3 }\n'
        "x.select.wavelength = [{ to = 1018 }, { from = 1032, to = 1078 }]"
    )
    assert command("fit", "job.toml")[0] == 0
    expected = PLS(3).fit(kept, series(data).sel(sample=kept.sample))
    np.testing.assert_allclose(load(tmp_path / "model").coefficients, expected.result_.coefficients)
    # New data needs neither the outliers nor the band, and an outlier that it has is scored.
    for i, new in enumerate((data[2:5], kept[5:9])):
        assert command("apply", "model", save(new, tmp_path / f"new{i}"), f"out{i}")[0] == 0
        np.testing.assert_allclose(load(tmp_path / f"out{i}").predictions, expected.predict(new))
    assert latent_stream.load(tmp_path / "model").exclude == {"sample": ["G003", "G015"]}


@pytest.mark.parametrize("labelled", [False, True])
def test_arrays_are_narrowed_by_position(labelled):
    x, y = planted(20, 6), planted(20, 1, seed=1)[:, 0]
    given = xr.DataArray(x, {"sample": np.arange(20)}, ("sample", "feature")) if labelled else x
    model = PLS(4, exclude={"sample": [0, 7], "feature": slice(2, 3)}, y_exclude={"sample": 9})
    rows, columns = np.delete(np.arange(20), [0, 7, 9]), [0, 1, 4, 5]
    expected = least_squares(x[np.ix_(rows, columns)], y[rows])
    np.testing.assert_allclose(model.fit(given, y).predict(x[rows]), expected)


def test_a_column_of_a_data_frame_can_mask_its_rows():
    table = pd.DataFrame(planted(20, 4), columns=list("abcd")).assign(ok=np.arange(20) % 5 > 0)
    model = PCA(2, mask="ok", exclude={"feature": "b"}).fit(table)
    assert_pca(model.result_, table[table.ok][list("acd")])


def test_a_mask_holds_in_new_data_without_being_there(tmp_path):
    data, sea = grid(), np.arange(12).reshape(3, 4) % 5 > 0
    given = data.to_dataset().assign(ocean=(("lon", "lat"), sea.T.astype("i1")))
    PCA(2, mask="ocean", preprocess="snv").fit(given).save(tmp_path / "model")
    model, cells = latent_stream.load(tmp_path / "model"), data.values[:, sea]
    cells = (cells - cells.mean(1)[:, None]) / cells.std(1, ddof=1)[:, None]
    assert_pca(model.result_, cells)
    np.testing.assert_array_equal(model.result_.x_mean.notnull(), sea)
    assert_same_scores(model, data.where(sea, np.inf).chunk(time=5))


def test_a_mask_from_another_file_pairs_by_label_and_counts_as_input(tmp_path):
    data = globe()
    land = xr.DataArray(np.arange(36).reshape(2, 18) % 7 / 6, [data.lat, data.lon], name="lsm")
    stored = land.assign_coords(lon=(land.lon + 180) % 360 - 180).sortby("lon")[::-1]
    stored = stored.rename(lat="latitude", lon="longitude").expand_dims("valid_time")
    mask, source = {"store": str(tmp_path / "lsm.nc")}, save(data, tmp_path / "in")
    select = {"lon": {"from": 280, "to": 40}}
    stored.to_netcdf(mask["store"])
    with pytest.raises(InputError, match=r"more than true and false.*keep = "):
        fit(data, x={"mask": mask})
    for factor in (1, 0.6):
        (factor * stored).to_netcdf(mask["store"])
        x = {"mask": mask | {"keep": {"to": 0.45}}, "select": select}
        result = fit_store(source, tmp_path / "model", x=x, model={"n_components": 2})
        sea = (factor * land <= 0.45) & land.lon.isin(ATLANTIC)
        assert_pca(result, data.values[:, sea.values])
    with pytest.raises(InputError, match=r"lsm.nc"):
        fit_store(source, mask["store"], x=x)
    stored[..., 1:].to_netcdf(mask["store"])
    with pytest.raises(InputError, match=r"'lsm' lacks 1 of .* labels of 'lon'"):
        fit(data, x={"mask": mask})


def test_masked_pixels_have_no_class(solver):
    pixels = xr.DataArray(planted(24, 5).reshape(4, 6, 5), dims=("y", "x", "band"), name="cube")
    kinds = np.arange(24).reshape(4, 6) % 3
    data = pixels.to_dataset().assign(kind=(("y", "x"), kinds), leaf=(("y", "x"), kinds > 0))
    x = {"sample_dims": ["y", "x"], "mask": "leaf"}
    result = fit(data, x=x, y={"variables": "kind"}, method="plsda", n_components=2, solver=solver)
    assert result["class"].values.tolist() == [1, 2]
    np.testing.assert_allclose(result.x_mean, pixels.values[kinds > 0].mean(0))


def test_y_has_its_own_mask_and_exclusions():
    x, y, sea = grid(20, 2, 2), grid(20, seed=3), np.arange(12).reshape(3, 4) % 5 > 0
    given = y.assign_coords(sea=(("lat", "lon"), sea))
    model = PLS(4, y_mask="sea", y_exclude={"time": "2001-02", "lon": 0}).fit(x, given)
    x, y, sea = x.drop_isel(time=1), y.drop_isel(time=1), sea[:, 1:]
    expected = least_squares(x, y.values[:, :, 1:][:, sea])
    np.testing.assert_allclose(model.predict(x).values[:, sea], expected)
    assert model.score(x, y) == pytest.approx(model.score(x, y.where(given.sea)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exclude": {"time": ["2001-02", "1999"]}}, "exclude.time = '1999' matches no label"),
        ({"exclude": {"depth": 0}}, "exclude names 'depth'"),
        ({"exclude": {"lon": slice(0, 360)}}, "leaves nothing of 'lon'"),
        ({"select": {"lat": [slice(0, 90), slice(70, 80)]}}, "70.*matches no label"),
        ({"select": {"lon": {"from": -80}}}, "Give both 'from' and 'to'"),
        ({"mask": "clear"}, "both samples and features"),
        ({"mask": "absent"}, "no variable 'absent'"),
        ({"mask": {"file": "a.nc"}}, "x.mask: .*store, variable, keep"),
        ({"area_weights": {"file": "a.nc"}}, "x.area_weights: .*store, variable"),
    ],
)
def test_bad_narrowing(settings, message):
    with pytest.raises(InputError, match=message):
        fit(globe().assign_coords(clear=globe() > 6), x=settings)


@pytest.mark.parametrize("cut", ["in the file", "by select", "by position"])
def test_savgol_filters_each_stretch_alone(cut):
    data, step = spectra(), {"step": "savgol", "window": 7, "deriv": 1}
    parts = [data[:, :15], data[:, 16:25], data[:, 32:]]
    given, x = {
        "in the file": (xr.concat(parts, "wavelength"), {}),
        "by select": (data, {"exclude": {"wavelength": [1030, slice(1050, 1062)]}}),
        "by position": (
            data.drop_vars("wavelength"),
            {"exclude": {"wavelength": [15, slice(25, 31)]}},
        ),
    }[cut]
    model = PCA(2, preprocess=[step], **x).fit(given)
    assert_pca(model.result_, np.hstack([savgol_filter(part, 7, 2, 1) for part in parts]))
    assert_same_scores(model, given)
    with pytest.raises(InputError, match=r"longer than the stretch.*\(8\).*split = false"):
        PCA(2, preprocess=[step | {"window": 9}], **x).fit(given)
    whole = PCA(2, preprocess=[step | {"window": 9, "split": False}], **x).fit(given)
    assert_pca(whole.result_, savgol_filter(np.hstack(parts), 9, 2, 1))


@pytest.mark.parametrize(
    "axis", [np.r_[0:20, 20:60:2], np.round(1.4 * np.arange(40)), 1e7 / np.arange(4000, 8000, 100)]
)
def test_an_uneven_axis_is_no_broken_one(axis):
    data = spectra().assign_coords(wavelength=axis)
    result = fit(data, x={"preprocess": [{"step": "savgol"}]}, n_components=2)
    assert_pca(result, savgol_filter(data, 11, 2))


def test_a_model_from_before_split_still_filters_across_gaps():
    data = spectra().drop_isel(wavelength=range(3, 9))
    result = fit(data, x={"preprocess": [{"step": "savgol", "split": False}]}, n_components=2)
    del header(result)["config"]["x"]["preprocess"][0]["split"]
    (step,) = read_model(result).steps
    np.testing.assert_allclose(step.apply(matrix(data), {}), savgol_filter(data, 11, 2))
    climatology = stored_config({"x": {"preprocess": [{"step": "climatology"}]}}).x.preprocess[0]
    assert not climatology.bounds


@pytest.mark.parametrize("chunks", [None, (1, 40, 360), (30, 7, 50)])
def test_scattered_positions_of_a_large_netcdf_variable(tmp_path, chunks):
    data = grid(lat=40, lon=360).assign_coords(lon=np.arange(360.0))
    encoding = {"chunksizes": np.minimum(chunks, data.shape)} if chunks else {}
    data.to_netcdf(tmp_path / "in.nc", encoding={"sst": encoding})
    x = {"select": {"lon": slice(-8, 4)}, "exclude": {"time": ["2001-02", "2002-07"]}}
    result = fit(str(tmp_path / "in.nc"), x=x, n_components=2)
    assert_pca(result, data.drop_isel(time=[1, 18])[..., np.r_[-8:5]])


def test_labels_to_exclude_may_come_as_python_has_them(tmp_path):
    data = globe()
    exclude = {"time": data.time[:3], "lon": range(0, 60, 20), "lat": []}
    PCA(2, exclude=exclude).fit(data).save(tmp_path / "model")
    stored = latent_stream.load(tmp_path / "model")
    assert_pca(stored.result_, data[3:, :, 3:])
    assert_pca(stored.fit(data).result_, data[3:, :, 3:])


def test_a_box_across_the_seam_is_in_order_in_netcdf(tmp_path):
    model = PCA(2, select={"lon": slice(280, 40)}).fit(globe())
    latent_stream.export(model.result_, tmp_path / "model.nc")
    stored = xr.load_dataset(tmp_path / "model.nc")
    np.testing.assert_array_equal(stored.lon, range(-80, 41, 20))
    np.testing.assert_array_equal(stored.loadings, model.result_.loadings)
    assert_same_scores(latent_stream.load(tmp_path / "model.nc"), globe())
