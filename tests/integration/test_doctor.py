"""`raysfda doctor` on a local Ray. test_autoscaling.py runs it as a job."""

import json

from processes import start_command, wait_for_exit
from services import find_free_port

from raysfda.commands import node_checks

DEFAULT_REPOSITORIES = ["resnet50.tv_in1k", "vit_small_patch14_dinov2.lvd142m"]


def create_hub_cache(directory):
    for name in DEFAULT_REPOSITORIES:
        repository = directory / f"models--timm--{name}"
        (repository / "snapshots" / "0").mkdir(parents=True)
        (repository / "snapshots" / "0" / "model.safetensors").touch()
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("0")
    return str(directory)


def test_working_setup_exits_with_0_and_writes_nothing(tmp_path):
    environment = {"HF_HUB_CACHE": create_hub_cache(tmp_path / "hub"), "MLFLOW_TRACKING_URI": ""}
    with start_command(["doctor", "--out", "runs/first", "--json"], tmp_path, environment) as process:
        output = wait_for_exit(process)
    diagnosis = json.loads(output[output.index("{") :])
    assert diagnosis["ok"]
    assert {"versions", "cache", "OUT", "MLflow tracking"} <= {check["name"] for check in diagnosis["checks"]}
    assert not (tmp_path / "runs").exists()


def test_each_failure_is_printed_with_its_remedy(tmp_path):
    (tmp_path / "file").touch()
    arguments = ["doctor", "--out", "file/run", "--tracking-uri", f"http://me:s3cret@127.0.0.1:{find_free_port()}"]
    with start_command(arguments, tmp_path) as process:
        output = wait_for_exit(process, expected_status=2)
    lines = output.splitlines()
    remedies = {
        line[7:].partition(":")[0]: lines[index + 1] for index, line in enumerate(lines) if line[:6] == "FAILED"
    }
    assert len(remedies) == 5
    assert "writable directory" in remedies["OUT"]
    assert "--tracking-uri" in remedies["MLflow registry"]
    assert "guide.model=DIRECTORY" in remedies["weights of guide.model"]
    assert "s3cret" not in output


def test_version_mismatch_and_full_disk_fail(monkeypatch):
    check = node_checks.check_versions(node_checks.get_versions() | {"torch": "1.0"})
    assert (check.ok, "(driver: 1.0)" in check.detail) == (False, True)
    monkeypatch.setattr(node_checks, "MIN_FREE_CACHE_BYTES", 2**62)
    assert not node_checks.check_cache_space().ok
