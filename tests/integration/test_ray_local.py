"""The Ray that raysfda starts itself, and faults of real processes."""

import ipaddress
import os
import random
import signal
import time

import psutil
import pytest
from gated import Gate
from processes import kill_processes, list_descendants, read_log, start_driver, wait_for_exit, wait_until
from run_checks import assert_run_complete, read_mlflow_runs, read_run_statuses, summarize_outcome
from tiny import ON_RAY, TINY

from raysfda import api


def list_listening_addresses(pid):
    pids = {pid, *(process.pid for process in list_descendants(pid))}
    sockets = [entry for entry in psutil.net_connections() if entry.pid in pids and entry.status == "LISTEN"]
    return {ipaddress.ip_address(entry.laddr.ip.removeprefix("::ffff:")) for entry in sockets}


def test_killed_worker_and_killed_driver_repeat_one_epoch_each(run_options, tmp_path):
    gate = Gate(tmp_path)
    gate.block_at(2)
    run_options |= {"trials": 3, "set": ON_RAY | gate.settings | {"resources.max_concurrent": 1, "resources.cpus": 1}}
    with start_driver(run_options, tmp_path, env={"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}) as process:
        wait_until(gate.is_blocking, "the second epoch ended", process=process)
        assert {address.is_loopback for address in list_listening_addresses(process.pid)} == {True}
        os.kill(gate.read_pids()[-1], signal.SIGKILL)
        gate.block_at(6)
        wait_until(gate.is_blocking, "the second trial started", process=process)
        assert len(set(gate.read_pids())) == 2  # The new actor is reused for the second trial.

    gate.unblock()
    run_options["set"] |= TINY
    result = api.tune("conmix", **run_options)
    assert len(gate.read_pids()) == 3 * 3 + 2
    assert_run_complete(result, trial_count=3)
    baseline = api.tune("conmix", **run_options | {"out": tmp_path / "baseline"})
    assert summarize_outcome(result) == summarize_outcome(baseline)


def test_sigint_stops_ray_and_ends_all_mlflow_runs(run_options, tmp_path):
    gate = Gate(tmp_path)
    gate.block_at(3)
    run_options |= {"trials": 2, "set": ON_RAY | gate.settings, "tracking_uri": f"sqlite:///{tmp_path}/mlflow.db"}
    with start_driver(run_options, tmp_path) as process:
        wait_until(gate.is_blocking, "three epochs ended", process=process)
        descendants = list_descendants(process.pid)
        try:
            os.killpg(process.pid, signal.SIGINT)
            output = wait_for_exit(process, expected_status=1)
            assert not psutil.wait_procs(descendants, timeout=60)[1]
        finally:
            kill_processes(descendants)
    assert "The same command resumes" in output
    assert "Traceback" not in output
    assert read_run_statuses(run_options["tracking_uri"]) <= {"KILLED", "FINISHED"}

    gate.unblock()
    run_options["set"] |= TINY
    assert_run_complete(api.tune("conmix", **run_options), trial_count=2)
    assert len(gate.read_pids()) <= 2 * 3 + 2


@pytest.mark.campaign
def test_train_workers_listen_on_loopback_only(run_options, tmp_path):
    gate = Gate(tmp_path)
    gate.block_at(2)
    with start_driver(run_options | {"workers": 2, "set": ON_RAY | gate.settings}, tmp_path) as process:
        wait_until(gate.is_blocking, "the first epoch ended", process=process)
        assert {address.is_loopback for address in list_listening_addresses(process.pid)} == {True}


@pytest.mark.campaign
@pytest.mark.parametrize("seed", range(20))
def test_driver_killed_at_random_time_resumes(seed, domains, tmp_path):
    """The driver is killed after a random number of written files and then up to 50 ms."""
    rng = random.Random(seed)
    output_directory = tmp_path / "out"
    options = {
        "source": domains["studio"],
        "target": [domains["dusk"], domains["fog"]],
        "out": output_directory,
        "trials": 4,
        "tracking_uri": f"sqlite:///{tmp_path}/mlflow.db",
        "set": TINY | {"source.epochs": 3, "resources.ray": seed % 4 == 0},  # Ray's start-up would dominate the time.
    }
    file_count = rng.randrange(1, 150)
    seen_paths = set()

    def is_kill_due():
        seen_paths.update(
            os.path.join(parent, name) for parent, _, names in os.walk(output_directory) for name in names
        )
        complete_count = sum(not path.endswith(".partial") for path in seen_paths)
        return complete_count >= file_count or (output_directory / "result.json").exists()

    with start_driver(options, tmp_path) as process:
        wait_until(is_kill_due, f"{file_count} files were written", process=process)
        time.sleep(rng.uniform(0, 0.05))
    print(f"killed after {file_count} files: {read_log(process).splitlines()[-1:]}")
    with start_driver(options, tmp_path) as process:
        wait_for_exit(process)
    result = api.load_result(output_directory)
    assert_run_complete(result, trial_count=4)
    assert read_run_statuses(options["tracking_uri"]) <= {"KILLED", "FINISHED"}
    assert len(read_mlflow_runs(result)[2]) == 13
