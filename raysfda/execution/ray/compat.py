"""Every use of a Ray interface that is not public. Check each one when upgrading Ray.

Ray is imported inside the functions, because it reads its environment on import.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def ensure_auth_token() -> None:
    """Create the user's token file if token authentication is on."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    ensure_token_if_auth_enabled()


@contextmanager
def bind_to_loopback() -> Iterator[None]:
    """Apply RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 even if Ray was imported before that was set."""
    from ray._private import ray_constants

    previous_value = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = previous_value


def has_autoscaler() -> bool:
    """Return whether any node has the instance id that the cluster launcher and KubeRay assign."""
    from ray._private.worker import global_worker

    return any(node.instance_id for node in global_worker.gcs_client.get_all_node_info().values())


def disable_restarts(tune_trial: Any) -> None:
    """Make Tune discard the trial's actor at its next error, instead of restarting the trial."""
    tune_trial.max_failures = 0
