import json
import re
import subprocess
import sys

import pytest
from processes import format_flags

from raysfda.cli.main import main


def list_imported_modules(*arguments):
    code = "import sys\nfrom raysfda.cli.main import main\ntry: main()\nfinally: print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code, *arguments], text=True).split())


def test_commands_import_only_what_they_need(source_model, domains, tmp_path):
    assert not list_imported_modules("--help") & {"torch", "numpy", "pyarrow", "pydantic"}
    assert not list_imported_modules("inspect", domains["dusk"]) & {"torch", "ray", "mlflow"}
    modules = list_imported_modules("predict", source_model, domains["dusk"], "--out", tmp_path / "labels.csv")
    assert not modules & {"ray", "mlflow"}
    assert (tmp_path / "labels.csv").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("tune conmx", "Did you mean 'conmix'"),
        ("tune conmix --trials many", "--trials: invalid int value"),
        ("tune conmix --set adapt.lr", "--set takes KEY=VALUE"),
        ("tune conmix --source {empty} --target {dusk}", "has no images"),
        ("tune conmix --source {dusk} --target {dusk} --target {dusk}", "More than one domain is called 'dusk'"),
        ("tune conmix --source {dusk} --target {dusk} --set model.backbone=resnt18 --out {empty}/out", "'resnet18'"),
        ("predict {model} {dusk} --out {empty}/labels.xlsx", r"\.csv or \.parquet"),
        ("predict models:/nothing@best {dusk} --out {empty}/labels.csv", "Cannot fetch models:/nothing@best"),
        ("evaluate {model} {dusk}/bike", "no labels that match"),
        ("export {model} --out {empty}/model.h5", r"\.onnx or \.pt2"),
        ("report {empty}", "not a run directory"),
        ("suitability", "--source"),
        ("import-model {empty}/none.pt --backbone resnet18 --classes {empty}/none.txt --out {empty}/model", "none\\."),
    ],
)
def test_invalid_input_exits_with_2_and_names_cause(arguments, message, domains, source_model, tmp_path, capsys):
    assert main(arguments.format(empty=tmp_path, dusk=domains["dusk"], model=source_model).split()) == 2
    output = capsys.readouterr()
    assert re.search(message, output.err.partition("raysfda: ")[2])
    assert output.err.count("raysfda: ") == 1
    assert not output.out


def test_commands_print_their_results(run_options, source_model, domains, capsys):
    assert main(["run", "shot", *format_flags(run_options)]) == 0
    output = capsys.readouterr()
    assert "dusk trial 0: epoch 3" in output.err
    assert "teacher" in output.out
    for command in (["evaluate", str(source_model)], ["inspect"]):
        assert main([*command, str(domains["dusk"]), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["dusk"]["images"] == 48
        assert main([*command, str(domains["dusk"])]) == 0
        assert "48 images" in capsys.readouterr().out
