"""Several real Ray nodes, each with its own cache, with real S3 and MLflow servers."""

import os

import psutil
import pytest
from gated import Gate
from processes import PYTHON_PATH, read_log, start_driver, wait_for_exit, wait_until
from run_checks import assert_run_complete
from services import find_free_port, generate_ray_token, start_mlflow_server
from tiny import ON_RAY

from raysfda import api


@pytest.fixture
def cluster(s3_bucket, monkeypatch):
    from ray.cluster_utils import Cluster

    generate_ray_token()
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("PYTHONPATH", PYTHON_PATH)
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "num_gpus": 0, "include_dashboard": False})
    yield cluster
    cluster.shutdown()


def add_node(cluster, cache_directory, **environment):
    return cluster.add_node(num_cpus=1, num_gpus=0, env_vars={"RAYSFDA_CACHE": str(cache_directory), **environment})


def test_search_survives_loss_of_one_node(cluster, run_options, tmp_path):
    cache_directories = [tmp_path / f"cache-{index}" for index in range(2)]
    nodes = {str(directory): add_node(cluster, directory) for directory in cache_directories}
    gate = Gate(tmp_path)
    gate.block_at(4)
    with start_mlflow_server(tmp_path, find_free_port()) as tracking_uri:
        run_options |= {"out": "s3://bucket/run", "tracking_uri": tracking_uri, "trials": 4}
        run_options["set"] = ON_RAY | gate.settings | {"adapt.epochs": 4}
        with start_driver(run_options, tmp_path, {"RAY_ADDRESS": cluster.address}) as process:
            wait_until(
                lambda: gate.is_blocking() and len(set(gate.read_pids())) == 2, "both nodes trained", process=process
            )
            cache_directory = psutil.Process(gate.read_pids()[0]).environ()["RAYSFDA_CACHE"]
            cluster.remove_node(nodes[cache_directory], allow_graceful=False)
            gate.unblock()
            wait_for_exit(process)
        assert_run_complete(api.load_result(run_options["out"]), trial_count=4)
    assert len(gate.read_pids()) <= 4 * 4 + 1
    assert [len(list(directory.glob("*.arrow"))) for directory in cache_directories] == [1, 1]


def test_output_that_one_node_cannot_write_is_rejected(cluster, run_options, tmp_path):
    add_node(cluster, tmp_path / "cache", AWS_ENDPOINT_URL=f"{os.environ['AWS_ENDPOINT_URL']}/elsewhere")
    run_options |= {"out": "s3://bucket/denied", "set": ON_RAY}
    with start_driver(run_options, tmp_path, {"RAY_ADDRESS": cluster.address}) as process:
        assert "Give every node credentials" in wait_for_exit(process, expected_status=2)


@pytest.mark.campaign
def test_search_waits_for_first_node_and_uses_later_ones(cluster, run_options, tmp_path):
    gate = Gate(tmp_path)
    gate.block_at(1)
    run_options |= {"trials": 4, "set": ON_RAY | gate.settings}
    with start_driver(run_options, tmp_path, {"RAY_ADDRESS": cluster.address}) as process:
        wait_until(lambda: "Waiting up to" in read_log(process), "the driver waited", process=process)
        for count in (1, 2, 3):
            add_node(cluster, tmp_path / f"cache-{count}")
            wait_until(lambda count=count: len(set(gate.read_pids())) == count, "the new node trained", process=process)
        gate.unblock()
        wait_for_exit(process)
    assert_run_complete(api.load_result(run_options["out"]), trial_count=4)


@pytest.mark.campaign
def test_search_times_out_after_losing_its_last_node(cluster, run_options, tmp_path):
    node = add_node(cluster, tmp_path / "cache")
    gate = Gate(tmp_path)
    gate.block_at(1)
    run_options["set"] = ON_RAY | gate.settings | {"resources.timeout": 5}
    with start_driver(run_options, tmp_path, {"RAY_ADDRESS": cluster.address}) as process:
        wait_until(gate.is_blocking, "the first epoch ended", process=process)
        cluster.remove_node(node, allow_graceful=False)
        assert "joined within resources.timeout=5 s" in wait_for_exit(process, expected_status=1)
