"""Ray's real autoscaler, whose fake provider starts nodes on this machine."""

import json
import re

import psutil
import pytest
import torch
from gated import Gate
from processes import BIN_DIRECTORY, REPOSITORY, format_flags, start_driver, start_process, wait_for_exit, wait_until
from run_checks import assert_run_complete, read_mlflow_runs
from services import start_autoscaling_cluster
from tiny import ON_RAY
from unit.test_deploy import read_stated_resources

from raysfda import api


def read_node_ids(pids):
    return {psutil.Process(pid).environ()["RAY_CLOUD_INSTANCE_ID"] for pid in set(pids)}


def submit_job(arguments, directory, environment):
    command = [BIN_DIRECTORY / "ray", "job", "submit", "--", *arguments]
    return start_process(command, directory / "job.log", environment)


def test_search_grows_empty_cluster_to_three_nodes(run_options, tmp_path):
    gate = Gate(tmp_path)
    gate.block_at(1)
    run_options |= {"trials": 4, "set": ON_RAY | gate.settings}
    with (
        start_autoscaling_cluster(tmp_path, {"cpu": {"resources": {"CPU": 1}, "max_workers": 3}}) as environment,
        start_driver(run_options, tmp_path, environment) as process,
    ):
        wait_until(lambda: len(read_node_ids(gate.read_pids())) == 3, "a trial ran on each node", process=process)
        gate.unblock()
        output = wait_for_exit(process)
    assert "for nodes that fit 1 worker(s) with 1 CPU(s) and 0 GPU(s) each" in output
    assert_run_complete(api.load_result(run_options["out"]), trial_count=4)


def test_two_workers_finish_from_one_live_node(run_options, tmp_path):
    worker_types = {"cpu": {"resources": {"CPU": 1}, "min_workers": 1, "max_workers": 3}}
    run_options |= {"trials": 1, "workers": 2, "set": ON_RAY | {"adapt.epochs": 1}}
    with (
        start_autoscaling_cluster(tmp_path, worker_types) as environment,
        start_driver(run_options, tmp_path, environment) as process,
    ):
        assert "the cluster has 1 CPU(s) and 0 GPU(s) on 1 node(s)" in wait_for_exit(process)
    result = api.load_result(run_options["out"])
    assert_run_complete(result, trial_count=1)
    devices = {run.info.run_name.partition(": ")[2]: run.data.tags["device"] for run in read_mlflow_runs(result)[2]}
    assert devices["dusk trial 0"] == "cpu (1 thread(s)), fp32, 2 workers"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the node's GPU must be unusable")
def test_deploy_settings_request_gpu_and_unusable_gpu_is_reported(run_options, tmp_path):
    worker_types = {
        "cpu": {"resources": {"CPU": 1}, "max_workers": 1},
        "gpu": {"resources": {"CPU": 1, "GPU": 1}, "max_workers": 1},
    }
    head_environment = {"RAYSFDA_RESOURCES": read_stated_resources("aws.yaml")[0]}
    script = REPOSITORY / "entrypoints" / "tune_conmix.py"
    with start_autoscaling_cluster(tmp_path, worker_types, head_environment) as environment:
        with submit_job(["python", script, *format_flags(run_options | {"set": ON_RAY})], tmp_path, environment) as job:
            output = wait_for_exit(job, expected_status=1)
        assert "for nodes that fit 1 worker(s) with 1 CPU(s) and 1 GPU(s) each" in output
        assert "A GPU is reserved on" in output
        assert not list(run_options["out"].rglob("epoch-*"))

        with submit_job(["raysfda", "doctor", "--json"], tmp_path, environment) as job:
            output = wait_for_exit(job, expected_status=1)
    checks = json.loads(re.search(r"^\{$.*?^\}$", output, re.DOTALL | re.MULTILINE)[0])["checks"]
    assert len({check["node"] for check in checks if check["name"] == "OUT" and check["ok"]}) == 2
    (failed_check,) = (check for check in checks if check["node"] and not check["ok"])
    assert failed_check["name"] == "GPU 0"
    assert "NVIDIA_VISIBLE_DEVICES=all" in failed_check["remedy"]
