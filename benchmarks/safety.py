"""Accuracy on class-imbalanced targets: the source model, the defaults' last epoch, the teacher."""

from pathlib import Path

from benchmarks.common import group_images_by_class, print_header, print_row, write_domain
from benchmarks.tasks import TaskRunner

SEED = 7  # The guard's thresholds were tuned on other random class subsets.
IMBALANCE_RATIO = 20
TASKS = [
    ("art_painting", "photo", "third"),
    ("art_painting", "photo", "tail"),
    ("webcam", "dslr", "third"),
    ("webcam", "dslr", "tail"),
    ("cartoon", "photo", "third"),
    ("dslr", "webcam", "tail"),
]
COLUMNS = [
    "task",
    "imbalance",
    "recipe",
    "source",
    "defaults, last epoch",
    "teacher",
    "source model returned",
]


def sample_imbalanced(groups: list[list[Path]], imbalance: str) -> list[Path]:
    """Return a class-imbalanced subset of the files.

    Args:
        groups: The files of each class.
        imbalance: `third` keeps a third of the classes. `tail` limits the class sizes to a
            geometric sequence, from the first class's size to 1/IMBALANCE_RATIO of it.
    """
    if imbalance == "third":
        return [file for files in groups[: round(len(groups) / 3)] for file in files]
    subset = []
    for rank, files in enumerate(groups):
        size = round(len(groups[0]) * IMBALANCE_RATIO ** (-rank / (len(groups) - 1)))
        subset += files[: max(1, size)]
    return subset


def main() -> None:
    runner = TaskRunner.from_command_line(__doc__)
    print_header(COLUMNS)
    for source, target, imbalance in TASKS:
        files = sample_imbalanced(group_images_by_class(runner.find_domain(target), SEED), imbalance)
        csv_file = write_domain(runner.output_directory / "lists" / f"{target}-{imbalance}.csv", files)
        for recipe in ("conmix", "guided"):
            run_name = f"safety-{recipe}-{source}-{csv_file.stem}"
            result = runner.run_search(run_name, recipe, source, csv_file, {}, trials=2)
            target_result = result.targets[csv_file.stem]
            last_epoch_accuracy = result.trials().query("trial == 0")["accuracy"].iloc[-1]
            print_row(
                f"{source}→{target}",
                imbalance,
                recipe,
                f"{target_result.accuracy['source']:.1f}",
                f"{last_epoch_accuracy:.1f}",
                f"{target_result.accuracy['teacher']:.1f}",
                "yes" if target_result.trial is None else "no",
            )


if __name__ == "__main__":
    main()
