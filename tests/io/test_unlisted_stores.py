"""A store whose files are not listed gives the same numbers as one whose files are."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import zarr
from fitting import fit, planted, save
from grids import assert_pca, grid


@pytest.fixture
def url(tmp_path):
    """Where a web server shows `tmp_path`."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("way", ["http", "object"])
@pytest.mark.parametrize(
    ("options", "setting", "lost"),
    [
        ({"attributes": {"scale_factor": 0.5, "add_offset": 3.0}}, "auto", "c/1/0"),
        ({"zarr_format": 2}, "missing", "1.0"),
        ({"shards": (6, 5)}, "missing", "c/1/0"),
    ],
)
def test_an_absent_chunk_is_missing_and_a_chunk_of_zeros_is_not(
    tmp_path, url, way, options, setting, lost
):
    values = (planted(24, 5) * 100).astype("i2")
    values[12:18] = 0
    chunks = (3, 5) if "shards" in options else (6, 5)
    config = {"write_empty_chunks": True}
    zarr.create_array(tmp_path / "in", data=values, chunks=chunks, config=config, **options)
    (tmp_path / "in" / lost).unlink()
    store = f"{url}/in" if way == "http" else zarr.storage.LocalStore(tmp_path / "in")
    result = fit(store, x={"absent_chunks": setting}, n_components=2)
    scale = options.get("attributes", {}).get("scale_factor", 1)
    assert_pca(result, np.delete(values, np.s_[6:12], 0) * scale)


@pytest.mark.parametrize("version", [2, 3])
def test_a_served_store_that_grew_after_it_was_consolidated(tmp_path, url, version):
    data = grid().drop_vars("time")
    save(data[:12], tmp_path / "in", zarr_format=version)
    zarr.open_array(tmp_path / "in/sst").append(data.values[12:])
    assert_pca(fit(f"{url}/in", n_components=2), data)
