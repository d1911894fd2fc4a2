"""An S3 server on loopback. Import the fixture in a `conftest.py` to use it."""

import boto3
import pytest
from moto.server import ThreadedMotoServer

AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
}


@pytest.fixture(scope="module")
def s3():
    """An S3 server on loopback with a bucket named `runs`, and environment variables that point to it."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint_url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (AWS_ENVIRONMENT | {"AWS_ENDPOINT_URL": endpoint_url}).items():
            patch.setenv(name, value)
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket="runs")
        yield client
    server.stop()
