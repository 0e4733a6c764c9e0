import pytest
from services import start_s3_server

from raysfda.storage import StoragePath


@pytest.fixture(scope="session")
def s3_bucket(tmp_path_factory):
    with start_s3_server(tmp_path_factory.mktemp("s3")) as environment, pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield StoragePath.parse("s3://bucket")
