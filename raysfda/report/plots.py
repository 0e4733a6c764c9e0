"""The report's plots, as SVG data URIs. In an <img> element, a name cannot inject markup.

`source_labels`, `teacher_labels` and `true_labels` are (N,) indices into `classes`, and
`true_labels` is -1 for an unlabeled image. `epochs` is one target's part of `Result.trials()`.
"""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import optuna
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.visualization import matplotlib as optuna_plots
from sklearn.metrics import confusion_matrix

from raysfda.evaluation.accuracy import compute_class_accuracies
from raysfda.report.images import encode_data_uri
from raysfda.search.trial import Trial

STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "backend": "agg",
}
MAX_LABELED_CLASSES = 40
MAX_CONFUSION_CLASSES = 500
FULL_WIDTH_PLOT_TITLE = "Parallel coordinates"  # The title of the plot that spans the page width.
SOURCE_COLOR = "#e69f00"
TEACHER_COLOR = "#0072b2"
CANDIDATE_COLOR = "#b0b0b0"


def _encode_svg(figure: Any) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", bbox_inches="tight", dpi=130, metadata={"Date": None})
    plt.close(figure)
    return encode_data_uri(buffer.getvalue(), "svg+xml")


def _create_panels(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure((width * count, height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _format_label(name: str) -> str:
    """Truncate `name` and replace characters that are invalid in XML."""
    # The leading space is for legends, which omit labels that start with an underscore.
    return " " + re.sub(r"[\x00-\x1f\ud800-\udfff]", " ", name)[:28]


def _infer_distribution(values: list[Any]) -> BaseDistribution:
    if all(type(value) in (int, float) for value in values):
        return FloatDistribution(min(values), max(values))
    return CategoricalDistribution(sorted(set(map(str, values))))


def _strip_adapt_prefix(values: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("adapt."): value for key, value in values.items()}


def _infer_search_space(trials: Sequence[Trial]) -> dict[str, BaseDistribution]:
    """Return a distribution for each parameter that all `trials` have and that varies."""
    search_space = {}
    for key in trials[0].params:
        if all(key in trial.params for trial in trials):
            distribution = _infer_distribution([trial.params[key] for trial in trials])
            if not distribution.single():
                search_space[key] = distribution
    return search_space


def _build_study(
    trials: Sequence[Trial],
    search_space: dict[str, BaseDistribution],
) -> optuna.Study:
    study = optuna.create_study(direction="maximize")
    trials_by_number = {trial.number: trial for trial in trials}
    for number in range(trials[-1].number + 1):
        trial = trials_by_number.get(number)
        if trial is None:  # A placeholder keeps Optuna's trial numbers equal to the run's.
            study.add_trial(optuna.create_trial(state=optuna.trial.TrialState.FAIL))
            continue
        params = {}
        for key, distribution in search_space.items():
            value = trial.params[key]
            params[key] = value if isinstance(distribution, FloatDistribution) else str(value)
        optuna_trial = optuna.create_trial(
            params=_strip_adapt_prefix(params),
            distributions=_strip_adapt_prefix(search_space),
            value=trial.best_candidate.score,
        )
        study.add_trial(optuna_trial)
    return study


def plot_search(trials: Sequence[Trial]) -> dict[str, str]:
    """Return Optuna's plots by title. A pruned trial appears with its best score."""
    trials = [trial for trial in trials if trial.is_selectable and trial.params]
    if len(trials) < 2:
        return {}
    search_space = _infer_search_space(trials)
    study = _build_study(trials, search_space)
    plot_functions: dict[str, Any] = {"Search history": optuna_plots.plot_optimization_history}
    if search_space and len({trial.best_candidate.score for trial in trials}) > 1:
        if len(trials) > 3:
            plot_functions["Parameter importance"] = optuna_plots.plot_param_importances
        plot_functions[FULL_WIDTH_PLOT_TITLE] = optuna_plots.plot_parallel_coordinate
    images = {}
    for title, plot in plot_functions.items():
        with plt.rc_context():  # Optuna changes the global style.
            axes = plot(study, target_name="score")
            for location in ("left", "center"):
                axes.set_title("", loc=location)
            axes.figure.set_size_inches(13 if title == FULL_WIDTH_PLOT_TITLE else 5.5, 3)
            images[title] = _encode_svg(axes.figure)
    return images


def plot_learning_curves(epochs: pd.DataFrame, best_trial: int | None) -> str:
    """Plot each trial's metrics by epoch, with the source model's as a dashed line."""
    titles = {
        "score": "Score",
        "diversity": "Diversity (entropy of class frequencies)",
        "accuracy": "Accuracy",
        "pseudo_label_accuracy": "Pseudo-label accuracy",
    }
    columns = [column for column in titles if column in epochs]
    figure, panels = _create_panels(len(columns), width=3, height=2.6)
    for column, axes in zip(columns, panels, strict=True):
        for number, rows in epochs.query("trial >= 0").groupby("trial"):
            is_best = number == best_trial
            color = TEACHER_COLOR if is_best else CANDIDATE_COLOR
            axes.plot(rows["epoch"], rows[column], ".-", color=color, zorder=2 + is_best)
        for value in epochs.query("trial == -1")[column].dropna():
            axes.axhline(value, color=SOURCE_COLOR, linestyle="--")
        axes.set(title=titles[column], xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _encode_svg(figure)


def _find_largest_indices(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest values, in ascending index order."""
    return np.sort(np.argsort(-values, kind="stable")[:count])


def _plot_paired_bars(
    names: Sequence[str],
    source_values: np.ndarray,
    teacher_values: np.ndarray,
    y_label: str,
) -> str:
    indices = _find_largest_indices(np.abs(teacher_values - source_values), MAX_LABELED_CLASSES)
    figure, (axes,) = _create_panels(1, width=max(5.5, 0.28 * len(indices)), height=3)
    x = np.arange(len(indices))
    axes.bar(x - 0.2, source_values[indices], 0.4, color=SOURCE_COLOR, label="source model")
    axes.bar(x + 0.2, teacher_values[indices], 0.4, color=TEACHER_COLOR, label="teacher")
    axes.set_xticks(x, [_format_label(names[index]) for index in indices], rotation=45, ha="right")
    axes.set_ylabel(y_label)
    if len(indices) < len(names):
        axes.set_xlabel(f"the {MAX_LABELED_CLASSES} classes that changed most")
    axes.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return _encode_svg(figure)


def plot_class_fractions(
    classes: Sequence[str],
    source_labels: np.ndarray,
    teacher_labels: np.ndarray,
) -> str:
    """Plot the percentage of predictions in each class."""

    def compute_percentages(labels: np.ndarray) -> np.ndarray:
        return 100 * np.bincount(labels, minlength=len(classes)) / len(labels)

    return _plot_paired_bars(
        classes,
        compute_percentages(source_labels),
        compute_percentages(teacher_labels),
        "% of predictions",
    )


def plot_class_accuracies(
    classes: Sequence[str],
    source_labels: np.ndarray,
    teacher_labels: np.ndarray,
    true_labels: np.ndarray,
) -> str:
    """Plot the accuracy on each class that has a labeled image."""
    source_accuracies = compute_class_accuracies(source_labels, true_labels)
    teacher_accuracies = compute_class_accuracies(teacher_labels, true_labels)
    return _plot_paired_bars(
        [classes[label] for label in source_accuracies],
        np.array(list(source_accuracies.values())),
        np.array(list(teacher_accuracies.values())),
        "accuracy",
    )


def plot_confusion(
    classes: Sequence[str],
    source_labels: np.ndarray,
    teacher_labels: np.ndarray,
    true_labels: np.ndarray,
) -> str:
    """Plot both models' row-normalized confusion matrices, over the most frequent classes."""
    is_labeled = true_labels >= 0
    image_counts = np.bincount(true_labels[is_labeled], minlength=len(classes))
    indices = _find_largest_indices(image_counts, MAX_CONFUSION_CLASSES)
    panel_size = 4 if len(classes) <= 15 else 6
    figure, panels = _create_panels(2, width=panel_size, height=panel_size)
    predictions = {"Source model": source_labels, "Teacher": teacher_labels}
    for axes, (title, labels) in zip(panels, predictions.items(), strict=True):
        matrix = confusion_matrix(
            true_labels[is_labeled],
            labels[is_labeled],
            labels=indices,
            normalize="true",
        )
        axes.imshow(matrix, "Blues", vmin=0, vmax=1)
        axes.set(title=title, xlabel="predicted", ylabel="true")
        if len(classes) <= MAX_LABELED_CLASSES:
            axes.set_xticks(indices, map(_format_label, classes), rotation=90)
            axes.set_yticks(indices, map(_format_label, classes))
    return _encode_svg(figure)


def plot_score_against_accuracy(epochs: pd.DataFrame, best_trial: int | None, best_epoch: int) -> str:
    """Plot each candidate's accuracy against its score."""
    figure, (axes,) = _create_panels(1, width=5.5, height=3)
    is_best = (epochs["trial"] == best_trial) & (epochs["epoch"] == best_epoch)
    groups = {
        "candidates": (epochs, CANDIDATE_COLOR),
        "source model": (epochs.query("trial == -1"), SOURCE_COLOR),
        "teacher": (epochs[is_best], TEACHER_COLOR),
    }
    for name, (rows, color) in groups.items():
        axes.scatter(rows["score"], rows["accuracy"], 20, color, label=name)
    axes.set(xlabel="score", ylabel="accuracy")
    axes.legend()
    return _encode_svg(figure)


def plot_embeddings(embeddings: dict[str, np.ndarray], groups: Mapping[str, Sequence[str]]) -> str:
    """Plot one scatter panel for each model.

    Args:
        embeddings: (N, 2) points, by panel title.
        groups: The N group names that determine the points' colors, by panel title.
    """
    figure, panels = _create_panels(len(embeddings), width=5, height=4)
    names = sorted({name for point_names in groups.values() for name in point_names})
    colormap = plt.get_cmap("tab10" if len(names) <= 10 else "tab20")
    handles = {}
    for axes, (title, points) in zip(panels, embeddings.items(), strict=True):
        for index, name in enumerate(names):
            x, y = points[np.asarray(groups[title]) == name].T
            color = colormap(index % colormap.N)
            handles[name] = axes.scatter(x, y, 7, [color], linewidths=0, rasterized=True)
        axes.set(title=title, xticks=[], yticks=[])
    if len(names) <= 20:
        figure.legend(
            handles.values(),
            map(_format_label, names),
            loc="outside right center",
            markerscale=2,
            frameon=False,
        )
    return _encode_svg(figure)
