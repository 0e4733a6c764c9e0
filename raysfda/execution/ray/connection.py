"""Connecting to the job's cluster, or starting a local Ray that is bound to loopback."""

import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raysfda.errors import InputError
from raysfda.execution.ray import compat

_LOCAL_RAY_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}


@contextmanager
def set_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and restore the whole environment afterwards."""
    previous_environment = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - previous_environment.keys():
            del os.environ[name]
        os.environ.update(previous_environment)


@contextmanager
def connect_to_ray() -> Iterator[None]:
    """Connect to RAY_ADDRESS, or start a local Ray. A connection that the caller made is used and left open."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS", "local")
    if address.startswith("ray://"):
        raise InputError("Ray Client (ray://) is not supported. Submit the command with `ray job submit`.")
    with _start_local_ray() if address == "local" else _init_ray(address=address):
        yield


@contextmanager
def _init_ray(**options: Any) -> Iterator[None]:
    import ray

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    ray.init(logging_level=logging.ERROR, log_to_driver=bool(os.environ.get("RAYSFDA_DEBUG")), **options)
    if callable(sigterm_handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler exits as if the run had failed.
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _start_local_ray() -> Iterator[None]:
    """Even with usage statistics off, Ray queries cloud metadata addresses unless HOME has a cluster config.

    Ray's own processes therefore get a temporary HOME with an empty config, and workers get the user's.
    """
    user_home = Path.home()
    with tempfile.TemporaryDirectory(prefix="raysfda-") as ray_home, set_environment(_LOCAL_RAY_ENVIRONMENT):
        Path(ray_home, "ray_bootstrap_config.yaml").write_text("{}")
        compat.ensure_auth_token()  # In the user's HOME, where Ray's commands read it.
        Path(ray_home, ".ray").symlink_to(user_home / ".ray")
        worker_environment = {"HOME": str(user_home), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        os.environ["HOME"] = ray_home
        with (
            compat.bind_to_loopback(),
            _init_ray(address="local", include_dashboard=False, runtime_env={"env_vars": worker_environment}),
        ):
            os.environ["HOME"] = str(user_home)
            yield
