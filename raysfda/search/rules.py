"""Selection rules, one for each kind of `--select-by` value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from raysfda.errors import InputError, make_unknown_name_error
from raysfda.search.trial import Trial
from raysfda.selection.ensemble import compute_ensemble_agreement
from raysfda.selection.scores import SCORES, find_score

ACCURACY_METRIC = "accuracy"
VALIDATION_ACCURACY_METRIC = "validation_accuracy"
_GUIDE_FREE_SCORE = "v_measure"


@dataclass(frozen=True)
class SelectionRule:
    """The default rule: the highest label-free score among the candidates that the guard accepts."""

    name: str
    label_metric: ClassVar[str | None] = None  # If set, this metric is the score, and the guard is off.
    retains_all_weights: ClassVar[bool] = False  # Whether a trial with a lower score can still be selected.

    @property
    def uses_target_labels(self) -> bool:
        return self.label_metric is not None

    @property
    def worker_score(self) -> str:
        """The label-free score that workers compute each epoch."""
        return self.name

    def check_target(self, target_name: str, has_test_labels: bool, has_validation_labels: bool) -> None:
        """Raise InputError if the target lacks labels that this rule needs."""

    def select_trial(self, trials: Sequence[Trial]) -> Trial | None:
        return max(trials, key=lambda trial: trial.sort_key, default=None)


class OracleRule(SelectionRule):
    """The highest target accuracy: the papers' protocol."""

    label_metric = ACCURACY_METRIC
    worker_score = _GUIDE_FREE_SCORE

    def check_target(self, target_name: str, has_test_labels: bool, has_validation_labels: bool) -> None:
        if not has_test_labels:
            raise InputError(f"--select-by oracle needs target labels, and {target_name!r} has none.")


class ValidationRule(SelectionRule):
    """The highest accuracy on the `--validation` images."""

    label_metric = VALIDATION_ACCURACY_METRIC
    worker_score = _GUIDE_FREE_SCORE

    def check_target(self, target_name: str, has_test_labels: bool, has_validation_labels: bool) -> None:
        if not has_validation_labels:
            raise InputError(f"The target {target_name!r} has no --validation images. Give each target its own.")


class EnsembleRule(SelectionRule):
    """Among each trial's best epoch, the highest agreement with the mean of all accepted candidates."""

    retains_all_weights = True
    worker_score = _GUIDE_FREE_SCORE

    def select_trial(self, trials: Sequence[Trial]) -> Trial | None:
        accepted_trials = [trial for trial in trials if not trial.best_candidate.rejection]
        ensemble_members = (
            trial.checkpoints.read_predictions(candidate.epoch)
            for trial in trials
            for candidate in trial.candidates
            if not candidate.rejection
        )
        agreements = compute_ensemble_agreement(ensemble_members, map(Trial.read_best_predictions, accepted_trials))
        return accepted_trials[int(np.argmax(agreements))] if accepted_trials else None


VALIDATION_RULE = "validation"
_NAMED_RULES = {"oracle": OracleRule, VALIDATION_RULE: ValidationRule, "ensemble": EnsembleRule}


def make_selection_rule(name: str) -> SelectionRule:
    if name in _NAMED_RULES:
        return _NAMED_RULES[name](name)
    if name not in SCORES and ":" not in name:
        raise make_unknown_name_error("score", name, [*SCORES, *_NAMED_RULES])
    find_score(name)
    return SelectionRule(name)
