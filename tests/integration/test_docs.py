"""Every command and example in the manual runs on tiny data or, if it needs a cluster or a data set, is validated."""

import os
import re
import shlex
import shutil
import sys
from functools import partial

import pytest
import torch
import torchvision
from key_reference import format_key_reference
from processes import REPOSITORY, format_flags
from tiny import CLASSES, TINY, make_domain

from raysfda import api
from raysfda.cli.main import main
from raysfda.cli.parser import make_parser
from raysfda.config.recipe import load_recipe
from raysfda.config.recipe_files import parse_yaml

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
SHORT_SETTINGS = TINY | {"trials": 2, "source.epochs": 1, "adapt.epochs": 1, "distill.epochs": 1}
TRAINING_COMMANDS = ("tune", "run", "train-source", "benchmark", "suitability")
OTHER_PROGRAMS = ("curl", "echo", "export", "kubectl", "mlflow", "pip", "ray")
DATASET_DOMAINS = {"$OFFICE": "amazon dslr webcam", "$PACS": "photo art_painting cartoon"}


def read_code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def user_files(tmp_path_factory):
    """The files that the manual assumes."""
    directory = tmp_path_factory.mktemp("user")
    for seed, name in enumerate(["photos", "paintings", "cartoons", "new-images", "few-labelled"]):
        make_domain(directory / name, seed, per_class=14 if name == "photos" else 2)
    torch.save(torchvision.models.resnet18(num_classes=3).state_dict(), directory / "model.pt")
    (directory / "classes.txt").write_text("\n".join(CLASSES))
    return directory


def get_short_settings(has_source_model):
    model_keys = ("model.backbone", "model.image_size") if has_source_model else ()
    return {key: value for key, value in SHORT_SETTINGS.items() if key not in model_keys}


def check_raysfda_command(line):
    expanded_line = re.sub(r"\$\w+", lambda match: DATASET_DOMAINS.get(match[0], match[0]), line)
    words = shlex.split(expanded_line, comments=True)[1:]
    arguments = make_parser().parse_args(words)
    if "recipe" in arguments:
        assignments = (assignment.partition("=") for assignment in getattr(arguments, "set", []))
        overrides = {key: parse_yaml(value, line) for key, _, value in assignments}
        load_recipe(arguments.recipe, overrides, getattr(arguments, "preset", []))
    is_demo = arguments.command in ("tune", "run") and "target" not in arguments  # test_demo.py runs it.
    if is_demo or arguments.command == "doctor" or re.search(r"\$|(s3|gs)://", line):
        return
    if arguments.command in TRAINING_COMMANDS:
        words += format_flags({"set": get_short_settings("source_model" in arguments)})
        words += ["--trials", "2"] if "trials" in arguments else []
    assert main(words) == 0, line


def check_shell_command(line):
    line = re.sub(r"^(\w+=\S* )*(ray job submit .*?-- )?", "", line.strip())
    line = re.sub(r"^python \S*entrypoints/tune_(\w+)\.py", r"raysfda tune \1", line)
    match line.partition(" #")[0].split():
        case ["raysfda", *_]:
            check_raysfda_command(line)
        case ["make", target, *_]:
            assert re.search(f"^{target}:", (REPOSITORY / "Makefile").read_text(), re.MULTILINE), line
        case ["python", "-m", module, *words]:
            source = (REPOSITORY / f"{module.replace('.', '/')}.py").read_text()
            assert all(f'"{word}"' in source or f'"{word[2:]}"' in source for word in words if word[:2] == "--"), line
        case ["python", script, *_]:
            assert (REPOSITORY / script).is_file() or os.path.isfile(script), line
        case [program, *_]:
            assert program in OTHER_PROGRAMS, f"no check for {line!r}"


def tune_briefly(tune, recipe, **options):
    settings = options.get("set", {}) | get_short_settings("source_model" in options)
    return tune(recipe, **options | {"trials": 2, "set": settings})


@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, user_files, tmp_path, monkeypatch):
    directory = shutil.copytree(user_files, tmp_path / "user")
    monkeypatch.chdir(directory)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.setattr(sys, "path", [*sys.path, str(directory)])
    namespace = {}
    for language, text in read_code_blocks(page):
        if file_name := re.match(r"# ([\w-]+\.(?:py|yaml))\n", text):
            (directory / file_name[1]).write_text(text)
        elif language == "python":
            with monkeypatch.context() as context:
                context.setattr(api, "tune", partial(tune_briefly, api.tune))
                exec(text, namespace)
        elif language == "bash":
            for line in text.replace("\\\n", " ").splitlines():
                check_shell_command(line)
        else:
            assert language in ("", "text"), f"no check for the {language} block {text!r}"
    for contract in (value for name, value in namespace.items() if name.startswith("Test")):
        # Worker processes cannot import a class that `exec` defined.
        for test_name in (name for name in dir(contract) if name.startswith("test_") and "workers" not in name):
            getattr(contract(), test_name)()


def test_outside_method_is_under_40_lines():
    example = next(text for _, text in read_code_blocks(REPOSITORY / "docs" / "extending.md") if "(Method)" in text)
    assert len(example.splitlines()) < 40


def test_key_reference_is_current():
    assert (REPOSITORY / "docs" / "keys.md").read_text("utf-8") == format_key_reference(), "run `make keys`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked_path = page.parent / path if path else page
        assert linked_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)$", linked_path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
