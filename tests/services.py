"""Real servers on loopback. `python tests/services.py` runs S3 and MLflow until Ctrl-C.

S3 is SeaweedFS if `weed` is on the PATH, and otherwise moto's server.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import boto3
import botocore.exceptions
import yaml
from processes import BIN_DIRECTORY, read_log, start_process, wait_until

ACCESS_KEY = "test-id"
SECRET_KEY = "test-secret"
FAKE_PROVIDER_MODULE = "ray.autoscaler._private.fake_multi_node.node_provider"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_responding(url):
    with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=5):
        return True
    return False


def _make_seaweedfs_command(directory, port):
    user = {"name": "test", "actions": ["Admin", "Read", "Write", "List"]}
    user["credentials"] = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    config_path = directory / "s3.json"
    config_path.write_text(json.dumps({"identities": [user]}))
    components = ("master", "volume", "filer")
    return [
        *["weed", "server", f"-dir={directory}", "-volume.max=64", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"],
        *["-master.telemetry=false", "-master.volumeSizeLimitMB=256"],
        *[f"-{name}.port{suffix}={find_free_port()}" for name in components for suffix in ("", ".grpc")],
        *["-s3", f"-s3.port={port}", f"-s3.port.grpc={find_free_port()}", "-s3.port.iceberg=0"],
        f"-s3.config={config_path}",
    ]


@contextmanager
def start_s3_server(directory):
    """Yield the environment variables of a server that has one bucket, `bucket`."""
    port = find_free_port()
    moto_command = [BIN_DIRECTORY / "moto_server", "-H", "127.0.0.1", "-p", port]
    command = _make_seaweedfs_command(directory, port) if shutil.which("weed") else moto_command
    endpoint = f"http://127.0.0.1:{port}"
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=ACCESS_KEY, aws_secret_access_key=SECRET_KEY
    )

    def create_bucket():
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return client.create_bucket(Bucket="bucket")

    with start_process(command, directory / "s3.log") as process:
        wait_until(create_bucket, "S3 started", process=process)
        yield {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }


@contextmanager
def start_gcs_server(directory, port):
    """Yield the URI of a bucket whose objects persist in `directory`. Anonymous access queries no metadata address."""
    command = [BIN_DIRECTORY / "gcp-storage-emulator", "start", "--host=127.0.0.1", f"--port={port}", "--quiet"]
    with start_process([*command, "--default-bucket=bucket"], directory / "gcs.log", cwd=directory) as process:
        wait_until(
            lambda: is_responding(f"http://127.0.0.1:{port}/storage/v1/b/bucket"), "GCS started", process=process
        )
        yield f"gs://anonymous@bucket?scheme=http&endpoint_override=127.0.0.1:{port}&retry_limit_seconds=1"


@contextmanager
def start_mlflow_server(directory, port):
    command = [BIN_DIRECTORY / "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{directory}/server.db"]
    command += ["--artifacts-destination", directory / "artifacts"]
    environment = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
    }
    with start_process(command, directory / "mlflow.log", environment) as process:
        wait_until(lambda: is_responding(f"http://127.0.0.1:{port}/health"), "MLflow started", process=process)
        yield f"http://127.0.0.1:{port}"


def generate_ray_token():
    subprocess.run([BIN_DIRECTORY / "ray", "get-auth-token", "--generate"], check=True, capture_output=True)


@contextmanager
def start_ray_head(directory, *options, env=None, port=None):
    """Run `ray start --head`, and yield the environment variables with which jobs and drivers reach it."""
    generate_ray_token()
    port = port or find_free_port()
    dashboard_port = find_free_port()
    command = [BIN_DIRECTORY / "ray", "start", "--head", "--block", f"--port={port}", *options]
    command += [f"--dashboard-port={dashboard_port}", f"--dashboard-agent-listen-port={find_free_port()}"]
    command += [f"--ray-client-server-port={find_free_port()}"]
    with start_process(command, directory / "ray.log", env, directory) as process:
        wait_until(lambda: "Ray runtime started" in read_log(process), "Ray started", process=process)
        yield {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard_port}", "RAY_ADDRESS": f"127.0.0.1:{port}"}


def start_autoscaling_cluster(directory, worker_types, env=None):
    """Start a head with no CPUs, under Ray's real autoscaler, whose fake provider starts local nodes.

    Args:
        directory: The head's working directory.
        worker_types: `resources`, `max_workers` and optionally `min_workers`, by node type.
        env: Further environment variables of all nodes.
    """
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

    port = find_free_port()
    node_types = {FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "max_workers": 0}} | worker_types
    for node_type in worker_types.values():
        node_type["resources"]["object_store_memory"] = 200 * 2**20
    command_lists = ["initialization_commands", "setup_commands", "head_setup_commands", "worker_setup_commands"]
    command_lists += ["head_start_ray_commands", "worker_start_ray_commands", "cluster_synced_files"]
    config = {
        "cluster_name": "test",
        "max_workers": sum(node_type["max_workers"] for node_type in worker_types.values()),
        "provider": {
            "type": "external",
            # The wheel lacks the defaults file of `type: fake_multinode`.
            "module": f"{FAKE_PROVIDER_MODULE}.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "launch_multiple": True,
            **dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True),
        },
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {name: {"node_config": {}} | node_type for name, node_type in node_types.items()},
        "idle_timeout_minutes": 30,
        "auth": {},
        "file_mounts": {},
        **{name: [] for name in command_lists},
    }
    config_path = directory / "cluster.yaml"
    config_path.write_text(yaml.safe_dump(config))
    environment = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
    }
    options = ["--num-cpus=0", "--num-gpus=0", f"--autoscaling-config={config_path}"]
    return start_ray_head(directory, *options, env=environment | (env or {}), port=port)


def main():
    with (
        tempfile.TemporaryDirectory() as directory,
        start_s3_server(Path(directory)) as environment,
        start_mlflow_server(Path(directory), find_free_port()) as tracking_uri,
        suppress(KeyboardInterrupt),
    ):
        environment["MLFLOW_TRACKING_URI"] = tracking_uri
        print(*(f"export {name}={value}" for name, value in environment.items()), sep=os.linesep)
        signal.pause()


if __name__ == "__main__":
    main()
