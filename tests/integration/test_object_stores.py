"""The storage layer and whole runs on real S3 and GCS servers."""

import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from gated import Gate
from processes import start_driver, wait_until
from run_checks import assert_run_complete
from services import find_free_port, start_gcs_server
from tiny import TINY

from raysfda import api
from raysfda.errors import InputError
from raysfda.runs import lock
from raysfda.storage import StorageError, StoragePath


@pytest.fixture(scope="module")
def gcs_bucket(tmp_path_factory):
    with start_gcs_server(tmp_path_factory.mktemp("gcs"), find_free_port()) as uri:
        yield StoragePath.parse(uri)


@pytest.fixture(params=["directory", "s3", "gcs"])
def root(request, tmp_path):
    if request.param == "directory":
        return StoragePath.parse(tmp_path / "root")
    return request.getfixturevalue(f"{request.param}_bucket") / tmp_path.name


def upload_directory(directory, destination):
    for path in filter(os.path.isfile, directory.rglob("*")):
        (destination / path.relative_to(directory).as_posix()).write(path.read_bytes())
    return str(destination)


def test_storage_contract(root):
    assert StoragePath.parse(str(root)) == root
    assert (root.list_names(), root.is_directory(), root.is_file()) == ([], False, False)
    root.delete_directory()
    (root / "missing").delete()
    with pytest.raises(FileNotFoundError):
        (root / "missing").read()

    for name in ("file", "file", "empty", "study/trial-0/epoch.json", "study/trial-1/epoch.json", "study-2/ä b.gz"):
        (root / name).write(b"" if name == "empty" else name.encode())
    assert root.list_names() == ["empty", "file", "study", "study-2"]
    assert (root / "study").list_names() == ["trial-0", "trial-1"]
    assert [(root / name).is_directory() for name in ("study", "file", "stud")] == [True, False, False]
    assert [(root / name).is_file() for name in ("study", "file", "empty")] == [False, True, True]
    assert [(root / name).read() for name in ("empty", "study-2/ä b.gz")] == [b"", "study-2/ä b.gz".encode()]

    with pytest.raises(KeyboardInterrupt), (root / "file").open_atomic() as stream:
        stream.write(b"incomplete")
        raise KeyboardInterrupt
    assert (root / "file").read() == b"file"

    (root / "file").delete()
    (root / "study").delete_directory()
    assert root.list_names() == ["empty", "study-2"]


def test_second_driver_is_rejected(root, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.5)
    with lock.lock_run_directory(root), pytest.raises(InputError, match="Another raysfda"):
        lock.lock_run_directory(root).__enter__()


def test_models_domains_and_predictions_in_storage(root, run_options, tmp_path):
    expected = api.predict(run_options["source_model"], run_options["target"])
    images = shutil.copytree(run_options["target"], tmp_path / "dusk")
    api.predict_to_file(run_options["source_model"], images, images / "list.parquet")
    upload_directory(images, root / "dusk")
    model = upload_directory(run_options["source_model"], root / "model")
    for domain in (root / "dusk", root / "dusk" / "list.parquet"):
        assert api.predict(model, str(domain)).equals(expected)
    api.predict_to_file(model, str(root / "dusk"), str(root / "labels.csv"))
    assert len((root / "labels.csv").read_text().splitlines()) == 1 + len(expected)


def test_search_on_gcs_is_killed_resumes_and_registers_models(gcs_bucket, run_options, domains, tmp_path, monkeypatch):
    gate = Gate(tmp_path)
    gate.block_at(5)
    run_options |= {
        "source_model": upload_directory(run_options["source_model"], gcs_bucket / "model"),
        "target": [upload_directory(domains["dusk"], gcs_bucket / "dusk"), domains["fog"]],
        "out": str(gcs_bucket / "runs" / "killed"),
        "trials": 2,
        "set": TINY | gate.settings | {"distill.trials": 1},
    }
    with start_driver(run_options, tmp_path) as process:
        wait_until(gate.is_blocking, "the second trial started", process=process)
    gate.unblock()
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.25)
    result = api.tune("conmix", **run_options)
    assert_run_complete(result, trial_count=2)
    assert len(gate.read_pids()) == 2 * 2 * 3 + 1
    expected = api.predict(result.path(result.student), domains["fog"])
    assert api.predict(result.mlflow["models"]["student"], domains["fog"]).equals(expected)


def test_outage_is_retried_once_access_is_verified(tmp_path, caplog):
    port = find_free_port()
    with start_gcs_server(tmp_path, port) as uri:
        path = StoragePath.parse(uri) / "file"
        path.write(b"before")
    with pytest.raises(StorageError, match="gs://anonymous@bucket/file"):
        path.read()

    path.enable_retries()
    with ThreadPoolExecutor() as executor, caplog.at_level(logging.WARNING):
        write = executor.submit(path.write, b"after")
        wait_until(lambda: "Retrying" in caplog.text, "the write failed", timeout=60)
        with start_gcs_server(tmp_path, port):
            write.result()
            assert path.read() == b"after"
    path.disable_retries()
