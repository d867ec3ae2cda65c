"""A simulated plant, its historian's files, and a server on this machine that takes its alerts."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import xarray as xr
from scipy.signal import lfilter

TAGS = ["feed", "steam", "pressure", "inlet", "outlet", "cooling", "level", "flow"]
NOISE = 0.2
_RESPONSE = np.array([[3, 2, 1, 0, 1, 2, -1, 2], [0, -1, 0.5, 2, 2, 1, 2, -2]])


def readings(days, per_day=96, seed=0):
    """Tags that follow two slowly varying causes, and the quality that a lab would measure."""
    rng, n = np.random.default_rng(seed), days * per_day
    causes = lfilter([0.6], [1, -0.8], rng.normal(size=(n, 2)), axis=0)
    time = pd.date_range("2025-01-01", periods=n, freq=pd.Timedelta(days=1) / per_day, name="time")
    tags = pd.DataFrame(50 + causes @ _RESPONSE + rng.normal(0, NOISE, (n, 8)), time, TAGS)
    return tags, pd.Series(causes @ [2, -1] + rng.normal(0, 0.1, n), time, name="quality")


def append(tags, store, chunk=96):
    """Add rows to a Zarr store, as a historian that writes one would."""
    coords = {"time": tags.index.values, "tag": np.array(tags.columns, object)}
    data = xr.DataArray(tags.values, coords, name="reading").to_dataset()
    if store.exists():
        data.to_zarr(store, append_dim="time", consolidated=False)
    else:
        encoding = {"reading": {"chunks": (chunk, tags.shape[1])}}
        encoding["time"] = {"units": "seconds since 2025-01-01", "dtype": "int64"}
        data.to_zarr(store, consolidated=False, encoding=encoding)


class Inbox(ThreadingHTTPServer):
    """Keeps the JSON that is posted to it. While `refusing` is set, it calls that and fails."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.received, self.refusing = [], None
        self.url = f"json://plant:hunter2@127.0.0.1:{self.server_port}/s3cret-path"

    def take(self):
        """The messages since the last call."""
        taken, self.received = self.received, []
        return taken


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        if refusing := self.server.refusing:
            refusing()
        else:
            self.server.received.append(json.loads(content))
        self.send_response(500 if refusing else 200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def inbox():
    with Inbox() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
