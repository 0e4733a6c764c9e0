import logging
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

# Set before Ray or MLflow is imported, so that they stay on loopback and the user's files are never touched.
HOME = Path(tempfile.mkdtemp(prefix="rs-"))
(HOME / "ray_bootstrap_config.yaml").write_text("{}")
for name in ("RAY_ADDRESS", "XDG_CACHE_HOME", "HF_HOME", "RAYSFDA_RESOURCES"):
    os.environ.pop(name, None)
os.environ.update(
    HOME=str(HOME),
    RAYSFDA_CACHE=str(HOME / "cache"),
    RAY_TMPDIR=str(HOME),
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    GLOO_SOCKET_IFNAME="lo",
    MLFLOW_TRACKING_URI=f"sqlite:///{HOME}/mlflow.db",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    DO_NOT_TRACK="1",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT, and children inherit that.


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def domains(tmp_path_factory):
    from tiny import make_domain

    root = tmp_path_factory.mktemp("domains")
    return {name: make_domain(root / name, seed) for seed, name in enumerate(["studio", "dusk", "fog", "snow"])}


@pytest.fixture(scope="session")
def source_model(domains, tmp_path_factory):
    from tiny import TINY

    from raysfda import api

    settings = TINY | {"source.epochs": 20, "source.holdout": 0}
    return Path(
        api.train_source("conmix", source=domains["studio"], out=tmp_path_factory.mktemp("model"), set=settings)
    )


@pytest.fixture
def run_options(domains, source_model, tmp_path):
    """The options of a small single-target run."""
    from tiny import TINY

    return {"source_model": source_model, "target": domains["dusk"], "out": tmp_path / "out", "set": dict(TINY)}


@pytest.fixture(scope="session")
def finished_run(domains, tmp_path_factory):
    """A complete multi-target search."""
    from tiny import TINY

    from raysfda import api

    targets = [domains["dusk"], f"<b>Real Wörld/$x$={domains['fog']}"]
    out = tmp_path_factory.mktemp("runs") / "finished"
    return api.tune(
        "conmix", source=domains["studio"], target=targets, unseen=domains["snow"], out=out, trials=5, set=TINY
    )


@pytest.fixture(autouse=True)
def reset_logging():
    yield
    logger = logging.getLogger("raysfda")
    logger.handlers = []
    logger.propagate = True
