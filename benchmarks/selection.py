"""Each label-free score's regret against the oracle, on pools of good, bad and collapsed candidates."""

import pandas as pd

from benchmarks.common import print_header, print_row, sample_images, write_domain
from benchmarks.tasks import TaskRunner
from raysfda.config.schema import Config, PruningSettings
from raysfda.runs.result import Result
from raysfda.search.trial import load_trials
from raysfda.selection import scores
from raysfda.selection.ensemble import compute_ensemble_agreement
from raysfda.selection.guard import get_rejection_reason

SPLITS = {
    "development": [("photo", "art_painting"), ("cartoon", "photo"), ("webcam", "dslr")],
    "held-out": [("photo", "cartoon"), ("cartoon", "art_painting"), ("dslr", "webcam")],
}
WIDE_RANGES = {
    "conmix": {"adapt.lr": [3e-4, 0.2], "adapt.lambda1": [0.02, 8], "adapt.lambda3": [0.05, 3]},
    "sticker": {"adapt.lr": [2e-4, 0.2]},
    "guided": {"adapt.lr": [3e-4, 0.3]},
}
IMAGE_COUNT = 320
TRIAL_COUNT = 4
EPOCH_COUNT = 3


def compute_snd(evidence: scores.Evidence) -> float:
    """Pools select by this score, because it is the only one that is not always logged."""
    return scores.compute_snd(evidence)


compute_snd.needs_guide = True  # type: ignore[attr-defined]


def make_pool(runner: TaskRunner, recipe: str, source: str, target: str, seed: int) -> Result:
    settings = {f"search.{key}": {"log": bounds} for key, bounds in WIDE_RANGES[recipe].items()} | {
        "seed": seed,
        "adapt.epochs": EPOCH_COUNT,
        "pruning.first_cut": 1,
    }
    csv_path = runner.output_directory / "lists" / f"{target}-sample.csv"
    write_domain(csv_path, sample_images(runner.find_domain(target), IMAGE_COUNT))
    run_name = f"pool-{recipe}-{source}-{target}"
    select_by = "benchmarks.selection:compute_snd"
    return runner.run_search(run_name, recipe, source, csv_path, settings, trials=TRIAL_COUNT, select_by=select_by)


def tabulate_candidates(pool: Result) -> pd.DataFrame:
    """Return a row for each candidate, with every score and the verdict of the current guard."""
    table = pool.trials().rename(columns={"score": "scores/snd"})
    baseline, *rows = table.to_dict("records")
    table["is_rejected"] = [False, *(bool(get_rejection_reason(row, baseline)) for row in rows)]
    predictions = [
        trial.checkpoints.read_predictions(candidate.epoch)
        for trial in load_trials(pool.final_study_directory)
        for candidate in trial.candidates
    ]
    members = [top_k for top_k, is_rejected in zip(predictions, table["is_rejected"], strict=True) if not is_rejected]
    table["scores/ensemble"] = compute_ensemble_agreement(members, predictions)
    return table.rename(columns=lambda name: name.removeprefix("scores/"))


def compute_regret(table: pd.DataFrame, score: str, subset: pd.DataFrame | None = None) -> float:
    """Return the best accuracy in `table` minus that of the candidate that `score` selects from `subset`."""
    selectable = (table if subset is None else subset).query("status != 'failed' and not is_rejected")
    return table["accuracy"].max() - selectable.loc[selectable[score].idxmax(), "accuracy"]


def simulate_pruning(table: pd.DataFrame, score: str) -> pd.DataFrame:
    """Return the candidates that remain if ASHA prunes after one epoch, with the trials run in order."""
    first_scores = table.query("epoch == 1").set_index("trial")[score]
    continued_trials = []
    for trial, value in first_scores.items():
        earlier_scores = first_scores.loc[:trial]
        if (earlier_scores > value).sum() < max(1, len(earlier_scores) // PruningSettings().reduction):
            continued_trials.append(trial)
    return table[table["trial"].isin(continued_trials) | (table["epoch"] <= 1)]


def main() -> None:
    runner = TaskRunner.from_command_line(__doc__)
    tasks = [(split, *task) for split, split_tasks in SPLITS.items() for task in split_tasks]
    pools = {
        (split, f"{source}→{target}", recipe): tabulate_candidates(make_pool(runner, recipe, source, target, seed))
        for seed, (split, source, target) in enumerate(tasks)
        for recipe in WIDE_RANGES
    }
    regret_columns = [f"{split}: {statistic}" for split in SPLITS for statistic in ("mean regret", "worst")]
    print_header(["score", *regret_columns, "rank correlation"])
    for score in [*scores.SCORES, "ensemble"]:
        cells = []
        for split in SPLITS:
            regrets = [compute_regret(table, score) for key, table in pools.items() if key[0] == split]
            cells += [sum(regrets) / len(regrets), max(regrets)]
        correlations = [table[score].corr(table["accuracy"], method="spearman") for table in pools.values()]
        print_row(score, *cells, pd.Series(correlations).mean())

    score = Config.model_fields["select_by"].default
    print_header(["split", "task", "pool", "source", "worst", "oracle", f"{score} regret", "with pruning", "best lr"])
    for key, table in pools.items():
        accuracies = table["accuracy"]
        regrets = [compute_regret(table, score), compute_regret(table, score, simulate_pruning(table, score))]
        best_lr = f"{table['adapt.lr'][accuracies.idxmax()]:.1g}"
        print_row(*key, accuracies[0], accuracies.min(), accuracies.max(), *regrets, best_lr)


if __name__ == "__main__":
    main()
