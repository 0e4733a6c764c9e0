import errno
import logging

import pytest
import torch

from raysfda.config.schema import Resources
from raysfda.errors import InputError, RunError
from raysfda.execution.failures import classify_failure, is_fatal_to_run
from raysfda.execution.ray import capacity, compat
from raysfda.execution.ray.capacity import CapacityPlanner
from raysfda.execution.ray.rendezvous import get_collective_environment
from raysfda.execution.ray.resources import NodeResources, ResourceRequest, plan_request
from raysfda.execution.ray.train import is_worker_loss
from raysfda.search.trial import FailureKind
from raysfda.storage import StorageError
from raysfda.training.device import PeerLostError
from raysfda.training.loop import DivergenceError

GPU_NODE = NodeResources(cpus=8, gpus=2)
CPU_NODE = NodeResources(cpus=6, gpus=0)


@pytest.mark.parametrize(
    ("workers", "cpus", "gpus", "expected"), [(1, 1, 0.25, 8), (1, 1, 0.4, 4), (2, 4, 1, 1), (1, 3, 0, 4)]
)
def test_count_slots(workers, cpus, gpus, expected):
    assert ResourceRequest(workers, cpus, gpus).count_slots([GPU_NODE, CPU_NODE]) == expected


@pytest.mark.parametrize(
    ("settings", "nodes", "job_count", "expected"),
    [
        ({}, [], 16, (1, 1, 0)),
        ({"gpus": 1}, [], 16, (1, 1, 1)),
        ({"gpus": 1}, [CPU_NODE], 16, (1, 1, 1)),
        ({}, [GPU_NODE, CPU_NODE], 16, (1, 4, 1)),
        ({"gpus": 0.25}, [GPU_NODE], 16, (1, 1, 0.25)),
        ({"gpus": 0.25}, [NodeResources(2, 1)], 16, (1, 0.5, 0.25)),
        ({"gpus": 0}, [GPU_NODE], 1, (1, 8, 0)),
        ({}, [CPU_NODE], 3, (1, 2, 0)),
        ({"max_concurrent": 2}, [CPU_NODE], 16, (1, 3, 0)),
        ({"workers": 2}, [NodeResources(1, 0)], 1, (2, 1, 0)),
    ],
)
def test_plan_request(settings, nodes, job_count, expected):
    assert plan_request(Resources(**settings), nodes, job_count) == ResourceRequest(*expected)


@pytest.fixture
def live_nodes(monkeypatch):
    """The list that `ray.nodes()` returns. The integration tests use the real one."""
    nodes = []
    monkeypatch.setattr(capacity, "list_live_nodes", lambda: nodes)
    monkeypatch.setattr(capacity, "get_node_id", lambda: "driver")
    monkeypatch.setattr(compat, "has_autoscaler", lambda: False)
    return nodes


def make_planner(**settings):
    planner = CapacityPlanner(Resources(**settings))
    planner.refresh_nodes()
    return planner


def test_apple_silicon_is_scheduled_by_its_cpus(live_nodes, monkeypatch):
    monkeypatch.setattr(capacity.sys, "platform", "darwin")
    live_nodes.append({"NodeID": "driver", "Resources": {"CPU": 8, "GPU": 1}})
    assert make_planner().plan_request(job_count=4) == ResourceRequest(1, 2, 0)


def test_plan_adopts_joining_gpu_and_keeps_it_when_node_is_lost(live_nodes):
    planner = make_planner()
    assert planner.plan_request().gpus == 0
    live_nodes.append({"NodeID": "gpu", "Resources": {"CPU": 4, "GPU": 1}})
    planner.refresh_nodes()
    assert planner.plan_request() == ResourceRequest(1, 4, 1)
    live_nodes[:] = [{"NodeID": "cpu", "Resources": {"CPU": 4}}]
    planner.refresh_nodes()
    assert planner.plan_request().gpus == 1


def test_request_is_infeasible_only_if_cluster_cannot_grow(live_nodes):
    live_nodes.append({"NodeID": "cpu", "Resources": {"CPU": 1}})
    request = ResourceRequest(2, 1, 0)
    make_planner(max_nodes=2).check_feasible(request)
    for settings in ({}, {"max_nodes": 1}):
        with pytest.raises(InputError, match=r"can never fit.*resources\.max_nodes"):
            make_planner(**settings).check_feasible(request)


def test_demand_is_limited_to_stated_node_count(live_nodes):
    live_nodes.append({"NodeID": "gpu", "Resources": {"CPU": 8, "GPU": 2}})
    request = ResourceRequest(1, 4, 1)
    assert make_planner().estimate_max_slots(request) == 2
    assert make_planner(max_nodes=3).estimate_max_slots(request) == 6


def test_wait_is_logged_and_times_out(live_nodes, monkeypatch, caplog):
    planner = make_planner(timeout=100)
    request = ResourceRequest(1, 1, 1)
    monkeypatch.setattr(capacity.time, "monotonic", lambda: 1000)
    with caplog.at_level(logging.WARNING):
        planner.check_timeout(request)
    assert "Waiting up to 100 s for nodes that fit 1 worker(s) with 1 CPU(s) and 1 GPU(s) each" in caplog.text
    monkeypatch.setattr(capacity.time, "monotonic", lambda: 1101)
    with pytest.raises(RunError, match=r"resources\.timeout=100"):
        planner.check_timeout(request)


def test_collectives_use_loopback_only_on_one_node():
    assert get_collective_environment(is_single_node=True)["NCCL_SOCKET_IFNAME"] in ("lo", "lo0")
    assert get_collective_environment(is_single_node=False) == {}


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (DivergenceError("loss is nan"), FailureKind.DIVERGENCE),
        (ValueError("training diverged"), FailureKind.EXCEPTION),
        (torch.OutOfMemoryError("CUDA out of memory"), FailureKind.OUT_OF_MEMORY),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), FailureKind.OUT_OF_MEMORY),
        (torch.AcceleratorError("device-side assert"), FailureKind.CUDA_ERROR),
    ],
)
def test_failure_kind_depends_on_exception_type(error, expected):
    assert not is_fatal_to_run(error)
    assert classify_failure(error).kind is expected


def test_storage_outage_is_not_worker_loss():
    outage = StorageError("AWS Error NETWORK_CONNECTION: connection refused")
    assert is_fatal_to_run(outage)
    assert not is_worker_loss(outage)
    assert is_worker_loss(PeerLostError("Read error"))
