"""Jobs and drivers on a real `ray start --head`."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from gated import Gate
from processes import BIN_DIRECTORY, REPOSITORY, format_flags, start_driver, start_process, wait_for_exit, wait_until
from run_checks import assert_run_complete, read_run_statuses
from services import start_ray_head
from tiny import ON_RAY, TINY

from raysfda import api


@pytest.fixture(scope="module")
def head_directory(tmp_path_factory):
    """It has `entrypoints/`, like a checkout, and keeps `runs/` out of the real one."""
    directory = tmp_path_factory.mktemp("head")
    (directory / "entrypoints").symlink_to(REPOSITORY / "entrypoints")
    return directory


@pytest.fixture(scope="module")
def head(head_directory):
    with start_ray_head(head_directory, "--num-cpus=2", "--num-gpus=0") as environment:
        yield environment


def submit_job(head, tmp_path, recipe, options, *ray_options):
    command = [BIN_DIRECTORY / "ray", "job", "submit", *ray_options, "--", "python", f"entrypoints/tune_{recipe}.py"]
    return start_process([*command, *format_flags(options)], tmp_path / "job.log", head, REPOSITORY)


def test_job_trains_source_model_teachers_and_student(head, head_directory, domains, tmp_path):
    options = {"source": domains["studio"], "target": [domains["dusk"], domains["fog"]], "trials": 3, "set": ON_RAY}
    with submit_job(head, tmp_path, "conmix", options) as process:
        output = wait_for_exit(process)
    assert "mlflow ui" in output
    assert "Device: cpu (1 thread(s)), fp32" in output
    result = api.load_result(next(head_directory.glob("runs/conmix-*")))
    assert_run_complete(result, trial_count=3)
    assert result.student == "models/student"


def test_job_with_working_directory_is_stopped_and_resumed(head, run_options, tmp_path):
    gate = Gate(tmp_path)
    gate.block_at(3)
    run_options |= {"out": "saved/run", "tracking_uri": "sqlite:///saved/mlflow.db"}
    run_options |= {"trials": 2, "set": ON_RAY | gate.settings}
    with submit_job(head, tmp_path, "conmix", run_options, "--working-dir=.", "--submission-id=stopped") as process:
        wait_until(gate.is_blocking, "three epochs ended", process=process)
        subprocess.run([BIN_DIRECTORY / "ray", "job", "stop", "stopped"], env=os.environ | head, check=True)
    output_directory = Path.home() / "raysfda" / "saved" / "run"
    tracking_uri = f"sqlite:///{output_directory.parent}/mlflow.db"
    assert read_run_statuses(tracking_uri) <= {"KILLED", "FINISHED"}

    gate.unblock()
    run_options |= {"out": output_directory, "tracking_uri": tracking_uri, "set": TINY | gate.settings}
    assert_run_complete(api.tune("conmix", **run_options), trial_count=2)
    assert len(gate.read_pids()) <= 2 * 3 + 2


def test_two_workers_equal_one_worker(head, domains, tmp_path):
    settings = {"model.backbone": "test_vit", "source.epochs": 2, "adapt.epochs": 2}  # CPUs cannot share batch norm.
    options = {"source": domains["studio"], "target": domains["dusk"], "trials": 1}
    expected = api.tune("conmix", **options, out=tmp_path / "one", set=TINY | settings)
    with start_driver(options | {"out": "two", "workers": 2, "set": ON_RAY | settings}, tmp_path, head) as process:
        wait_for_exit(process)
    actual = api.load_result(tmp_path / "two")
    for model in ("models/source", "models/teacher-dusk"):
        weights = [api.load_model(result.path(model)).state_dict() for result in (actual, expected)]
        torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
    losses = [result.trials()["loss/consistency"].dropna().tolist() for result in (actual, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_request_that_fixed_cluster_cannot_fit_is_rejected(head, run_options, tmp_path):
    with start_driver(run_options | {"workers": 3, "set": ON_RAY}, tmp_path, head) as process:
        assert "can never fit" in wait_for_exit(process, expected_status=2)
    assert not list(run_options["out"].glob("*/"))


def test_cuda_error_fails_one_trial_and_replaces_its_actor(head, run_options, tmp_path):
    gate = Gate(tmp_path)
    gate.unblock()
    settings = {"search.adapt.raises_cuda_error": {"choice": [True]}, "resources.max_concurrent": 1}
    with start_driver(run_options | {"trials": 2, "set": ON_RAY | gate.settings | settings}, tmp_path, head) as process:
        assert "The first: AcceleratorError: CUDA error" in wait_for_exit(process, expected_status=1)
    assert len(gate.read_pids()) == len(set(gate.read_pids())) == 2


@pytest.mark.campaign
def test_trials_under_train_are_pruned(head, run_options, tmp_path):
    run_options |= {"trials": 5, "set": ON_RAY | {"resources.train_trials": True}}
    with start_driver(run_options, tmp_path, head) as process:
        wait_for_exit(process)
    result = api.load_result(run_options["out"])
    assert_run_complete(result, trial_count=5)
    assert result.targets["dusk"].trials["pruned"]


@pytest.mark.campaign
def test_killed_train_worker_restarts_its_group(head, run_options, tmp_path):
    gate = Gate(tmp_path)
    gate.block_at(4)
    run_options |= {"trials": 1, "workers": 2, "set": ON_RAY | gate.settings}
    with start_driver(run_options, tmp_path, head) as process:
        wait_until(gate.is_blocking, "the second epoch ended", process=process)
        os.kill(gate.read_pids()[-1], 9)
        gate.unblock()
        wait_for_exit(process)
    assert_run_complete(api.load_result(run_options["out"]), trial_count=1)


@pytest.mark.campaign
@pytest.mark.parametrize("recipe", ["conmix", "sticker", "guided"])
def test_demo_as_job(recipe, head, head_directory, tmp_path):
    with submit_job(head, tmp_path, recipe, {}) as process:
        print(wait_for_exit(process))
    for target in api.load_result(next(head_directory.glob(f"runs/demo-{recipe}-*"))).targets.values():
        assert target.accuracy["teacher"] >= target.accuracy["source"] + 5 * (recipe == "conmix")
