"""The HTML report, rendered in a headless browser."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from run_checks import read_mlflow_runs
from selenium import webdriver
from tiny import TINY, create_untrained_classifier

from raysfda import api
from raysfda.report.gradcam import compute_grad_cam

OFFLINE_BROWSER_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    driver_path = shutil.which("chromedriver")
    if not driver_path:
        pytest.skip("requires chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    for flag in OFFLINE_BROWSER_FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as chrome:
        yield chrome


def render_page_text(browser, file):
    """Return the visible text, after checking that the page and all its images load."""
    browser.get(Path(file).as_uri())
    assert browser.get_log("browser") == []
    widths = browser.execute_script("return [...document.images].map(image => image.naturalWidth)")
    assert min(widths) > 0
    return browser.execute_script("return document.body.innerText")


def test_report_renders_offline_and_escapes_names(finished_run, browser):
    text = render_page_text(browser, api.report(finished_run.out))
    assert "<b>Real Wörld/$x$" in text
    assert "without target labels" in text
    for title in ("Search history", "Parameter importance", "Parallel coordinates"):
        assert title in text
    assert "Confusion" in text
    assert "t-SNE by domain" in text
    client, parent_run, _ = read_mlflow_runs(finished_run)
    artifacts = client.list_artifacts(parent_run.info.run_id)
    assert "report.html" in [artifact.path for artifact in artifacts]


def test_report_without_labels_or_image_files(run_options, browser, tmp_path):
    target = tmp_path / "unlabeled"
    target.mkdir()
    for index, file in enumerate(run_options["target"].glob("*/*")):
        shutil.copy(file, target / f"{index}.png")
    api.run("conmix", **run_options | {"target": target, "set": TINY | {"adapt.lr": 0.02}})
    text = render_page_text(browser, api.report(run_options["out"]))
    assert "t-SNE by predicted class" in text
    assert "Grad-CAM" in text
    assert "Accuracy" not in text

    shutil.rmtree(target)
    text = render_page_text(browser, api.report(run_options["out"]))
    assert "Predicted class" in text
    assert "have moved" in text


@pytest.mark.parametrize(
    "backbone",
    ["test_resnet", "test_vit", "test_convnext", "swin_tiny_patch4_window7_224"],
)
def test_grad_cam_is_normalized_and_independent_of_the_batch(backbone):
    model = create_untrained_classifier(backbone, 96).eval()
    rng = torch.Generator().manual_seed(0)
    images = torch.randint(256, (4, 96, 96, 3), generator=rng).byte().numpy()
    heatmaps = compute_grad_cam(model, images)
    assert heatmaps.shape == (4, 96, 96)
    assert heatmaps.min() >= 0
    assert heatmaps.max() == 1
    np.testing.assert_allclose(compute_grad_cam(model, images[1:2])[0], heatmaps[1], atol=1e-3)
