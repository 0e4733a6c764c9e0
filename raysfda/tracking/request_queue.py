"""A background queue of idempotent MLflow requests, in which a failing request never blocks another."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from raysfda.tracking.client import is_transient_error

_MAX_RETRY_DELAY_SECONDS = 15


@dataclass
class _Request:
    send: Callable[[], None]
    failure_count: int = 0
    retry_time: float = 0.0


class RequestQueue:
    """Call `start` before `flush`."""

    def __init__(self, on_outage: Callable[[Exception], None], on_rejection: Callable[[str, Exception], None]) -> None:
        """
        Args:
            on_outage: Called with the first transient error of an outage. The request is retried.
            on_rejection: Called with a request's key and its permanent error. The request is dropped.
        """
        self._on_outage = on_outage
        self._on_rejection = on_rejection
        self._requests: dict[str, _Request] = {}
        self._condition = threading.Condition()
        self._is_failing = False
        self._is_closed = False

    def start(self) -> None:
        threading.Thread(target=self._send_requests, daemon=True).start()

    def submit(self, key: str, send: Callable[[], None]) -> None:
        """Queue `send`, replacing any request that is pending under `key` and taking its position."""
        with self._condition:
            previous = self._requests.get(key, _Request(send))
            self._requests[key] = _Request(send, previous.failure_count, previous.retry_time)
            self._condition.notify_all()

    def flush(self, timeout: float) -> bool:
        """Wait until the queue is empty, or has only failed for `timeout` seconds. Return whether it is empty."""
        last_success_time = time.monotonic()
        with self._condition:
            while self._requests and not self._is_closed and time.monotonic() < last_success_time + timeout:
                if not self._is_failing:
                    last_success_time = time.monotonic()
                self._condition.wait(0.2)
            return not self._requests

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _wait_for_request(self) -> tuple[str, _Request] | None:
        with self._condition:
            while not self._is_closed:
                for key, request in self._requests.items():
                    if request.retry_time <= time.monotonic():
                        return key, request
                self._condition.wait(0.2 if self._requests else None)
            return None

    def _send_requests(self) -> None:
        while entry := self._wait_for_request():
            key, request = entry
            try:
                request.send()
            except Exception as error:
                if is_transient_error(error):
                    self._schedule_retry(key, error)
                    continue
                self._on_rejection(key, error)
            with self._condition:
                self._is_failing = False
                latest_request = self._requests.pop(key)
                if latest_request is not request:  # It was replaced meanwhile. Other keys go first.
                    self._requests[key] = latest_request
                self._condition.notify_all()

    def _schedule_retry(self, key: str, error: Exception) -> None:
        with self._condition:
            is_new_outage = not any(request.failure_count for request in self._requests.values())
            self._is_failing = True
            request = self._requests[key]
            request.failure_count += 1
            request.retry_time = time.monotonic() + min(2 ** (request.failure_count - 1), _MAX_RETRY_DELAY_SECONDS)
        if is_new_outage:
            self._on_outage(error)
