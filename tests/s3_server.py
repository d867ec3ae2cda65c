"""Fixtures for S3: moto's server on loopback. Import both `s3_server` and `s3_url`."""

import logging
import os
import uuid

import pytest

BUCKET = "latent-stream-tests"


@pytest.fixture(scope="session")
def s3_server():
    """The endpoint. It is set in the environment, so subprocesses reach it too."""
    import boto3
    from moto.server import ThreadedMotoServer
    from s3fs import S3FileSystem

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy-key")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("no_proxy", "127.0.0.1", prepend=",")
        server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        S3FileSystem.clear_instance_cache()
        boto3.Session().client("s3").create_bucket(Bucket=BUCKET)
        yield endpoint
        server.stop()


@pytest.fixture
def s3_url(s3_server):
    """An unused s3://bucket/prefix."""
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"
