import os
import subprocess
import sys

import pytest

from raysfda.errors import InputError
from raysfda.naming import compute_digest, slugify
from raysfda.storage import StoragePath, resolve_output_path


def test_output_paths_avoid_ray_working_directory(tmp_path, monkeypatch):
    working_directory = tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_1"
    working_directory.mkdir(parents=True)
    monkeypatch.chdir(working_directory)
    assert resolve_output_path("runs/a") == StoragePath.parse("~/raysfda/runs/a")
    with pytest.raises(InputError, match="temporary working directory"):
        resolve_output_path(working_directory / "runs")


def test_slugs_are_distinct_and_alphanumeric():
    names = ["a", "A", "a b", "a/b", "a-b", "..", "猫", "犬", "x" * 300, "a'@>"]
    slugs = set(map(slugify, names))
    assert len(slugs) == len(names)
    assert all(slug.replace("-", "").isalnum() and len(slug) < 64 for slug in slugs)


def test_stored_names_match_format_1():
    assert slugify("Real World") == "real-world-e24556"
    assert compute_digest(["=cat", "Alarm_Clock", "bike"]) == "f5a5cc5c52a171f5"


@pytest.mark.parametrize("uri", ["s3://key:secret@bucket/run", "gs://key@bucket/run"])
def test_storage_uri_with_credentials_is_rejected(uri):
    with pytest.raises(InputError, match="must not hold credentials"):
        StoragePath.parse(uri)


@pytest.mark.parametrize("imports", ["raysfda, huggingface_hub.constants", "huggingface_hub.constants, raysfda"])
def test_hub_telemetry_is_disabled_in_either_import_order(imports):
    code = f"import {imports}; c = huggingface_hub.constants; print(c.HF_HUB_DISABLE_TELEMETRY, c.HF_HUB_ETAG_TIMEOUT)"
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name and "TRACK" not in name}
    environment["HF_HUB_ETAG_TIMEOUT"] = "1500000000"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "True 86400\n"
