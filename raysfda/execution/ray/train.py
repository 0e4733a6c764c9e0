"""Running a job under Ray Train's TorchTrainer."""

import os
import tempfile
import uuid
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from threading import Thread

import ray
import torch.distributed as dist
from ray import cloudpickle
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.util.queue import Empty, Queue

from raysfda.execution.failures import WorkerExitError
from raysfda.execution.ray.capacity import get_node_id
from raysfda.execution.ray.nodes import DriverNode, get_affinity_options
from raysfda.execution.ray.rendezvous import RendezvousConfig
from raysfda.execution.ray.resources import ResourceRequest
from raysfda.training.checkpoints import EpochResult
from raysfda.training.device import Device, PeerLostError
from raysfda.training.job import Job, run_job
from raysfda.training.loop import DivergenceError

MAX_FAILURES = 8  # Restarts after a worker or a node exits. An exception in the job is not restarted.
_SHUTDOWN_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class _Channel:
    """Each message is paired with the id of a worker's attempt, so that a restarted worker ignores stale ones."""

    result_queue: Queue  # From the workers: an EpochResult or an exception.
    decision_queue: Queue  # To rank 0: whether to continue.

    def send_message(self, attempt_id: str, message: EpochResult | Exception) -> None:
        # As bytes, because unpickling the message would make the queue's actor import torch.
        self.result_queue.put(cloudpickle.dumps((attempt_id, message)))

    def report_epoch(self, attempt_id: str, result: EpochResult) -> bool:
        self.send_message(attempt_id, result)
        while True:
            recipient_id, should_continue = self.decision_queue.get()
            if recipient_id == attempt_id:
                return should_continue


def is_worker_loss(error: Exception) -> bool:
    """Return whether `error` means that another process exited, so that Train must restart the group."""
    return isinstance(error, PeerLostError | dist.DistError | ray.exceptions.RayError)


def _run_worker(job: Job, request: ResourceRequest, driver_node: DriverNode, channel: _Channel) -> None:
    """Wait for a decision after each epoch, so that the job never runs ahead of its study."""
    attempt_id = uuid.uuid4().hex
    try:
        with driver_node.prepare_worker(job.required_stores, request):
            device = Device.detect(job.precision)
            for result in run_job(job):
                should_continue = device.rank == 0 and channel.report_epoch(attempt_id, result)
                if not device.broadcast_from_rank_zero(should_continue):
                    return
    except Exception as error:
        if is_worker_loss(error):
            raise
        channel.send_message(attempt_id, error)
        if request.workers > 1 and not isinstance(error, DivergenceError):
            # The other workers are blocked in a collective. An exit now would make Train restart the group.
            channel.decision_queue.get()
            raise


def train_on_ray(
    job: Job, request: ResourceRequest, driver_node: DriverNode, on_poll: Callable[[], None] = lambda: None
) -> Generator[EpochResult, None, None]:
    """Like `run_job`, on Train workers. `on_poll` is called periodically while no result is ready."""
    queue_options = get_affinity_options(get_node_id())
    channel = _Channel(Queue(actor_options=queue_options), Queue(actor_options=queue_options))
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.3")
    os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "600")  # A cloud node takes minutes to start.
    # The job writes its own checkpoints, so Train's storage stays empty.
    with tempfile.TemporaryDirectory(prefix="raysfda-", ignore_cleanup_errors=True) as storage_path:
        trainer = TorchTrainer(
            lambda: _run_worker(job, request, driver_node, channel),
            torch_config=RendezvousConfig(),
            scaling_config=ScalingConfig(
                num_workers=request.workers, use_gpu=bool(request.gpus), resources_per_worker=request.bundle
            ),
            run_config=RunConfig(storage_path=storage_path, failure_config=FailureConfig(max_failures=MAX_FAILURES)),
        )
        fit_future: Future[None] = Future()
        Thread(target=_fit_trainer, args=(trainer, fit_future), daemon=True).start()
        yield from _stream_results(channel, fit_future, on_poll)


def _fit_trainer(trainer: TorchTrainer, fit_future: Future[None]) -> None:
    try:
        trainer.fit()
        fit_future.set_result(None)
    except Exception as error:
        fit_future.set_exception(WorkerExitError(f"Ray Train failed (max_failures={MAX_FAILURES}): {error}"))


def _stream_results(
    channel: _Channel, fit_future: Future[None], on_poll: Callable[[], None]
) -> Generator[EpochResult, None, None]:
    while not (fit_future.done() and channel.result_queue.empty()):
        try:
            attempt_id, message = cloudpickle.loads(channel.result_queue.get(timeout=0.5))
        except Empty:
            on_poll()
            continue
        if isinstance(message, Exception):
            raise message
        try:
            yield message
        except GeneratorExit:
            channel.decision_queue.put((attempt_id, False))
            with suppress(TimeoutError, WorkerExitError):
                fit_future.result(_SHUTDOWN_TIMEOUT_SECONDS)  # Train releases its resources only when `fit` returns.
            raise
        channel.decision_queue.put((attempt_id, True))
    fit_future.result()
