"""Starting commands, and killing every process that they start."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

TESTS_DIRECTORY = Path(__file__).parent
REPOSITORY = TESTS_DIRECTORY.parent
BIN_DIRECTORY = Path(sys.executable).parent
PYTHON_PATH = os.pathsep.join([str(TESTS_DIRECTORY), str(REPOSITORY)])


def format_flags(options):
    """Convert keyword arguments of the Python interface to command-line arguments."""
    arguments = []
    for name, value in options.items():
        values = [f"{key}={json.dumps(item)}" for key, item in value.items()] if name == "set" else value
        for item in values if isinstance(values, list) else [values]:
            arguments += [f"--{name.replace('_', '-')}", str(item)]
    return arguments


def wait_until(condition, description, timeout=300, process=None):
    """Return the first true result of `condition()`. Fail if `process` exits first."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert process is None or process.poll() is None, f"exited before {description}:\n{read_log(process)}"
        assert time.monotonic() < deadline, f"timed out before {description}:\n{process and read_log(process)}"
        time.sleep(0.05)
    return result


def list_descendants(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).children(recursive=True)
    return []


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def start_process(command, log_path, env=None, cwd=None):
    """Yield a process that writes to `log_path`, and kill it and its descendants afterwards."""
    search_path = f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": search_path, "PYTHONPATH": PYTHON_PATH} | (env or {})
    with log_path.open("w") as log:
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=environment, cwd=cwd, start_new_session=True
        )
    process.log_path = log_path
    try:
        yield process
    finally:
        descendants = list_descendants(process.pid)
        process.kill()
        kill_processes(descendants)
        process.wait()


def start_command(arguments, directory, env=None):
    command = [BIN_DIRECTORY / "raysfda", *arguments]
    return start_process(command, directory / f"{time.time_ns()}.log", env, directory)


def start_driver(options, directory, env=None):
    return start_command(["tune", "conmix", *format_flags(options)], directory, env)


def read_log(process):
    return process.log_path.read_text()


def wait_for_exit(process, expected_status=0):
    """Return the output of `process` once it has exited with `expected_status`."""
    assert process.wait(timeout=600) == expected_status, read_log(process)
    return read_log(process)
