"""raysfda's search against the stock Ray wiring.

Both start from one source model and select by v_measure. raysfda's time includes registering its
best model. Ray's start-up is excluded for both.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks.common import print_header, print_row, sample_images, write_domain
from benchmarks.stock import run_stock_search, save_best_stock_model
from raysfda import api
from raysfda.execution.ray.connection import connect_to_ray
from raysfda.storage import StoragePath


def summarize_timing(epochs: pd.DataFrame, wall_seconds: float, slot_count: int) -> dict[str, float]:
    return {
        "epochs run": len(epochs),
        "seconds an epoch": epochs["seconds"].mean(),
        "time ÷ time in epochs": wall_seconds * slot_count / epochs["seconds"].sum(),
        "total seconds": wall_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=os.path.abspath, help="a source model directory")
    parser.add_argument("target", type=Path, help="a directory of class directories")
    for name, default in {"images": 128, "trials": 24, "epochs": 5, "frozen-stages": 2, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    files = sample_images(options.target, options.images)
    settings = {"adapt.epochs": options.epochs, "model.frozen_stages": options.frozen_stages, "seed": options.seed}
    settings["adapt.min_steps"] = 0  # An epoch of the stock search is one pass.
    with tempfile.TemporaryDirectory() as directory:
        os.environ["RAYSFDA_CACHE"] = f"{directory}/cache"
        import raysfda.tracking  # noqa: F401  # Disables MLflow's telemetry for both searches.

        with connect_to_ray():
            import ray

            slot_count = int(ray.cluster_resources().get("GPU") or ray.cluster_resources()["CPU"])
            start_time = time.perf_counter()
            result = api.tune(
                "conmix",
                source_model=options.model,
                target=write_domain(Path(directory, "target.csv"), files),
                out=f"{directory}/raysfda",
                trials=options.trials,
                select_by="v_measure",
                set=settings,
            )
            epochs = result.trials().query("trial >= 0")
            timing = summarize_timing(epochs, time.perf_counter() - start_time, slot_count)
            start_time = time.perf_counter()
            stock_epochs = run_stock_search(options, files, directory, slot_count)
            stock_timing = summarize_timing(stock_epochs, time.perf_counter() - start_time, slot_count)
        models = [
            save_best_stock_model(options.model, stock_epochs, StoragePath.parse(directory) / "stock-best"),
            result.path(result.targets["target"].teacher),
        ]
        accuracies = [api.evaluate(model, f"all={options.target}")["all"]["accuracy"] for model in models]

    print_header(["", "stock", "raysfda", "ratio"])
    for name, value in timing.items():
        print_row(name, stock_timing[name], value, stock_timing[name] / value)
    for name, column in {"score of the selected model": "score", "its accuracy": "accuracy"}.items():
        print_row(name, *(table[column][table["score"].idxmax()] for table in (stock_epochs, epochs)), "")
    print_row("its accuracy on all the target's images", *accuracies, "")


if __name__ == "__main__":
    main()
