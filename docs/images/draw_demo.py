"""Draws the README's figure from a finished demo run.

raysfda tune conmix --set resources.ray=false --out runs/demo
python docs/images/draw_demo.py runs/demo docs/images/demo.png
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from raysfda import api
from raysfda.data.demo import generate_demo_domains

CORRECT_COLOR = "#0072b2"
INCORRECT_COLOR = "#c8430a"
DIGITS = [str(digit) for digit in range(10)]


def draw_images(axes: Axes, domain: Path, title: str) -> list[str]:
    """Draw the first image of each class, and return the paths relative to `domain`."""
    files = [min((domain / digit).iterdir()) for digit in DIGITS]
    for index, file in enumerate(files):
        pixels = np.asarray(Image.open(file).convert("RGB"))
        axes.imshow(pixels, extent=(index - 0.46, index + 0.46, 0, 0.92))
    axes.text(-0.7, 0.46, title, ha="right", va="center", weight="bold")
    axes.set_xlim(-4, 11.6)
    axes.set_axis_off()
    return [file.relative_to(domain).as_posix() for file in files]


def draw_predictions(axes: Axes, y: float, title: str, labels: list[str], accuracy: float) -> None:
    axes.text(-0.7, y, title, ha="right", va="center")
    for index, label in enumerate(labels):
        is_correct = label == DIGITS[index]
        text = label if is_correct else f"{label} ✗"
        color = CORRECT_COLOR if is_correct else INCORRECT_COLOR
        axes.text(index, y, text, ha="center", va="center", color=color, weight="bold")
    axes.text(11.4, y, f"{accuracy:.1f}%", ha="right", va="center", weight="bold")


def main(run_directory: str, output_file: str) -> None:
    result = api.load_result(run_directory)
    domains = generate_demo_domains()
    figure = Figure((8.2, 3.4), layout="constrained")
    source_axes, *target_axes = figure.subplots(3, 1, height_ratios=[1, 2, 2])
    draw_images(source_axes, domains["printed"], "Source: printed")
    source_axes.set_ylim(-0.08, 0.92)
    models = {"source": ("source model", result.source_model), "student": ("adapted model", result.student)}
    for axes, (name, target) in zip(target_axes, result.targets.items(), strict=True):
        paths = draw_images(axes, domains[name], f"Target: {name}")
        axes.text(11.4, 0.2, "accuracy on\nall images", ha="right", fontsize=9)
        for y, (role, (title, model)) in zip((-0.3, -0.75), models.items(), strict=True):
            labels = api.predict(result.path(model), domains[name]).set_index("path")["label"]
            draw_predictions(axes, y, title, labels[paths].tolist(), target.accuracy[role])
        axes.set_ylim(-1.08, 0.92)
    figure.savefig(output_file, dpi=130, facecolor="white")


if __name__ == "__main__":
    main(*sys.argv[1:])
