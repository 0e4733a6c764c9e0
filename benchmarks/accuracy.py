"""Check that each method still adapts PACS photo to cartoon with `--preset quick`.

The exit status is 1 if a label-free pick is below its minimum accuracy.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.common import print_header, print_row
from raysfda import api

SOURCE_DOMAIN = "photo"
TARGET_DOMAIN = "cartoon"
# In percent: about 6 points below the measured accuracies, to allow for other hardware.
MIN_ACCURACIES = {"aad": 47, "conmix": 58, "guided": 86, "nrc": 45, "shot": 54, "sticker": 61}
OVERRIDES = {"resources.ray": False}


def measure_accuracies(recipe: str, domain_directories: list[Path], output_directory: str) -> tuple[float, float]:
    """Run the defaults of `recipe`. Return the accuracies of the source model and of the pick."""
    table = api.benchmark(
        recipe,
        domain_directories,
        tasks=[f"{SOURCE_DOMAIN}:{TARGET_DOMAIN}"],
        preset="quick",
        set=OVERRIDES,
        out=output_directory,
    )
    return float(table["mean"]["source model"]), float(table["mean"]["label-free pick"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory that contains pacs/photo and pacs/cartoon")
    parser.add_argument("recipes", nargs="*", choices=MIN_ACCURACIES, help="by default, all")
    options = parser.parse_args()
    domain_directories = [options.data / "pacs" / name for name in (SOURCE_DOMAIN, TARGET_DOMAIN)]
    for directory in domain_directories:
        if not directory.is_dir():
            parser.error(f"{directory} is not a directory")
    exit_status = 0
    print_header(["recipe", "source model", "pick", "minimum", "result"])
    # An existing output directory would be resumed, and would report the results of earlier code.
    with tempfile.TemporaryDirectory() as output_directory:
        for recipe in options.recipes or MIN_ACCURACIES:
            source_accuracy, accuracy = measure_accuracies(recipe, domain_directories, output_directory)
            has_passed = accuracy >= MIN_ACCURACIES[recipe]
            result = "passed" if has_passed else "FAILED"
            print_row(recipe, str(source_accuracy), str(accuracy), MIN_ACCURACIES[recipe], result)
            if not has_passed:
                exit_status = 1
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
