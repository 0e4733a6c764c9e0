"""Mutual exclusion of the drivers of one run directory."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from raysfda.errors import InputError
from raysfda.storage import StoragePath

HEARTBEAT_SECONDS = 3.0
_LOCK_FILE = ".lock"
_POLL_INTERVAL_SECONDS = 0.5


def _make_locked_error(directory: StoragePath) -> InputError:
    return InputError(f"Another raysfda process is using {directory}. Wait for it, stop it, or choose another --out.")


@contextmanager
def lock_run_directory(directory: StoragePath) -> Iterator[None]:
    with _hold_file_lock(directory) if directory.is_local else _hold_lease(directory):
        yield


@contextmanager
def _hold_file_lock(directory: StoragePath) -> Iterator[None]:
    try:
        directory.filesystem.create_dir(directory.path)
        lock = FileLock((directory / _LOCK_FILE).path).acquire(timeout=0)
    except Timeout:
        raise _make_locked_error(directory) from None
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error}") from error
    with lock:
        yield


@contextmanager
def _hold_lease(directory: StoragePath) -> Iterator[None]:
    """Object stores have no locks. The holder keeps rewriting a file, which needs no synchronized clocks."""
    lease_path = directory / _LOCK_FILE
    stop_event = threading.Event()

    def renew_lease() -> bytes:
        token = uuid.uuid4().bytes
        lease_path.write(token)
        return token

    def is_overwritten_within(token: bytes, seconds: float) -> bool:
        for _ in range(round(seconds / _POLL_INTERVAL_SECONDS)):
            time.sleep(_POLL_INTERVAL_SECONDS)
            if lease_path.is_file() and lease_path.read() != token:
                return True
        return False

    def send_heartbeats() -> None:
        while not stop_event.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                renew_lease()

    try:
        is_held = lease_path.is_file() and is_overwritten_within(lease_path.read(), 4 * HEARTBEAT_SECONDS)
        if is_held or is_overwritten_within(renew_lease(), 1):
            raise _make_locked_error(directory)
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error}") from error
    thread = threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        directory.disable_retries()  # A lease expires by itself, so an outage must not delay the exit.
        thread.join()
        with suppress(OSError):
            lease_path.delete()
