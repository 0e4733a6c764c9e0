"""Offline checks of the files in deploy/."""

import json
import shlex
from importlib import resources

import jsonschema
import pytest
import yaml
from processes import REPOSITORY

from raysfda.cli.parser import make_parser
from raysfda.config.recipe import load_recipe
from raysfda.execution.ray.resources import plan_request


def read_deploy_file(name):
    return yaml.safe_load((REPOSITORY / "deploy" / name).read_text())


def read_stated_resources(name):
    """Return the value of RAYSFDA_RESOURCES on the head, and the file's limit on worker nodes."""
    config = read_deploy_file(name)
    if name == "rayjob.yaml":
        cluster = config["spec"]["rayClusterSpec"]
        (container,) = cluster["headGroupSpec"]["template"]["spec"]["containers"]
        variables = {variable["name"]: variable["value"] for variable in container["env"]}
        return variables["RAYSFDA_RESOURCES"], cluster["workerGroupSpecs"][0]["maxReplicas"]
    arguments = shlex.split(config["head_start_ray_commands"][-1])
    return arguments[0].removeprefix("RAYSFDA_RESOURCES="), config["max_workers"]


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml"])
def test_launcher_file_matches_ray_schema(name):
    schema = json.loads((resources.files("ray.autoscaler") / "ray-schema.json").read_text())
    jsonschema.validate(read_deploy_file(name), schema)
    assert read_deploy_file(name)["auth_mode"] == "token"


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml", "rayjob.yaml"])
def test_first_request_on_empty_cluster_has_gpu(name, monkeypatch):
    stated_resources, max_workers = read_stated_resources(name)
    monkeypatch.setenv("RAYSFDA_RESOURCES", stated_resources)
    settings = load_recipe("conmix").make_config().resources
    assert plan_request(settings, nodes=[], job_count=16).bundle == {"CPU": 1, "GPU": 1}
    assert settings.max_nodes == max_workers
    assert load_recipe("conmix", {"resources.gpus": 0.25}).make_config().resources.gpus == 0.25


def test_rayjob_has_valid_entrypoint_and_authentication():
    job = read_deploy_file("rayjob.yaml")["spec"]
    _, script, *arguments = shlex.split(job["entrypoint"])
    assert (REPOSITORY / script.removeprefix("/opt/raysfda/")).is_file()
    assert make_parser().parse_args(["tune", "conmix", *arguments]).out.startswith("s3://")
    assert job["rayClusterSpec"]["authOptions"] == {"mode": "token"}


def test_dockerfile_copies_existing_paths():
    lines = [line.split() for line in (REPOSITORY / "deploy" / "Dockerfile").read_text().splitlines()]
    paths = [path for line in lines if line[:1] == ["COPY"] for path in line[1:-1]]
    assert "search_spaces" in paths
    assert all((REPOSITORY / path).exists() for path in paths)


def test_image_exposes_gpus_under_nvidia_runtime():
    assert "ENV NVIDIA_VISIBLE_DEVICES=all" in (REPOSITORY / "deploy" / "Dockerfile").read_text()
