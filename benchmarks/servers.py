"""Servers on loopback, which live as long as a benchmark needs them."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from measure import measure

_UPLOAD = """
import sys, s3fs
s3 = s3fs.S3FileSystem()
s3.mkdir("data")
s3.put(sys.argv[1], "data/in.zarr", recursive=True)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(port, *arguments):
    """`python -m *arguments`, for as long as it is needed, once it listens on loopback."""
    command, quiet = [sys.executable, "-m", *map(str, arguments)], subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, stderr=quiet, stdin=subprocess.PIPE) as process:
        try:
            while process.poll() is None:
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield
        finally:
            process.terminate()


@contextmanager
def on_s3(store):
    """The URL of a copy of `store` on moto's server, and the environment that reaches it."""
    port = free_port()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "benchmark",
        "AWS_SECRET_ACCESS_KEY": "benchmark",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    with serving(port, "moto.server", "--host=127.0.0.1", f"--port={port}"):
        upload = measure("-c", _UPLOAD, store, environment=environment)
        assert upload.failure is None, upload.failure
        yield "s3://data/in.zarr", environment
