"""Every interface through which a finished model predicts."""

import base64
import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import onnxruntime
import pandas as pd
import torch
from processes import BIN_DIRECTORY, start_process, wait_until
from services import find_free_port, is_responding

from raysfda import api
from raysfda.models.directory import get_preprocessing

PREDICT_WITHOUT_RAYSFDA = """
import sys; sys.modules["raysfda"] = None
import mlflow, pathlib
files = [pathlib.Path(name).read_bytes() for name in sys.argv[2:]]
print(mlflow.pyfunc.load_model(sys.argv[1]).predict(files).to_json())
"""


def test_csv_escapes_formulas_and_reads_back(source_model, domains, tmp_path):
    images = shutil.copytree(domains["studio"], tmp_path / "studio")
    expected = api.predict(source_model, images)
    csv_path = Path(api.predict_to_file(source_model, images, images / "predicted.csv"))
    header, first_row, *_ = csv.reader(csv_path.read_text().splitlines())
    assert header == ["path", "label", "confidence"]
    assert first_row[:2] == ["'=cat/0.png", "'=cat"]
    assert pd.read_parquet(api.predict_to_file(source_model, images, tmp_path / "predicted.parquet")).equals(expected)
    assert api.evaluate(source_model, csv_path)["predicted"]["accuracy"] == 100


def predict_with_onnx(model_directory, images, directory):
    session = onnxruntime.InferenceSession(api.export(model_directory, directory / "model.onnx"))
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    return [classes[session.run(None, {"images": image[None]})[0].argmax()] for image in images]


def predict_with_pt2(model_directory, images, directory):
    extra_files = {"classes": ""}
    program = torch.export.load(api.export(model_directory, directory / "model.pt2"), extra_files=extra_files).module()
    return [json.loads(extra_files["classes"])[label] for label in program(torch.from_numpy(images)).argmax(1)]


def predict_with_pyfunc(uri, paths, directory):
    output = subprocess.check_output([sys.executable, "-c", PREDICT_WITHOUT_RAYSFDA, uri, *paths], cwd=directory)
    return list(json.loads(output)["label"].values())


def predict_with_server(uri, paths, directory):
    port = find_free_port()
    command = [BIN_DIRECTORY / "mlflow", "models", "serve", "-m", uri, "--env-manager=local", "-h", "127.0.0.1"]
    with start_process([*command, "-p", port], directory / "serve.log") as server:
        wait_until(lambda: is_responding(f"http://127.0.0.1:{port}/ping"), "the server started", process=server)
        body = json.dumps({"inputs": [base64.b64encode(path.read_bytes()).decode() for path in paths]}).encode()
        request = Request(f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"})
        return [row["label"] for row in json.load(build_opener(ProxyHandler({})).open(request))["predictions"]]


def test_all_interfaces_give_labels_that_match_result_json(finished_run, domains, tmp_path):
    teacher = finished_run.path("models/teacher-dusk")
    uri = "models:/finished-teacher-dusk@best"
    predictions = api.predict(teacher, domains["dusk"])
    expected = predictions.label.tolist()
    paths = [domains["dusk"] / path for path in predictions.path]
    accuracy = 100 * np.mean(np.array(expected) == [path.parent.name for path in paths])
    assert accuracy == finished_run.targets["dusk"].accuracy["teacher"]

    preprocessing = get_preprocessing(api.load_model(teacher).spec)
    images = preprocessing.crop_center(np.stack([preprocessing.decode(path.read_bytes()) for path in paths])).copy()
    assert api.predict(uri, domains["dusk"]).label.tolist() == expected
    assert predict_with_onnx(teacher, images, tmp_path) == expected
    assert predict_with_pt2(teacher, images, tmp_path) == expected
    assert predict_with_pyfunc(uri, paths, tmp_path) == expected
    assert predict_with_server(uri, paths, tmp_path) == expected
