"""The study alone: epochs are simulated, with no training."""

from types import SimpleNamespace

import numpy as np
import pytest

from raysfda.config.recipe import KeyGroup, load_recipe
from raysfda.search.rules import make_selection_rule
from raysfda.search.study import Study, StudyConfig
from raysfda.search.trial import Candidate, FailureKind, TrialState
from raysfda.selection.rejection import RejectionReason
from raysfda.storage import StoragePath
from raysfda.training.checkpoints import EpochFile, EpochResult

EPOCH_COUNT = 5


def score_epoch(trial, result):
    rejection = RejectionReason.COLLAPSE if result.metrics["rejected"] else None
    return Candidate(epoch=result.epoch, score=result.metrics["score"], rejection=rejection, metrics={}, time=0)


def load_study(directory, trial_count, rule_name="entropy"):
    config = StudyConfig(
        directory=StoragePath.parse(directory),
        recipe=load_recipe("conmix"),
        key_group=KeyGroup.ADAPT,
        trial_count=trial_count,
        rule=make_selection_rule(rule_name),
        make_job=lambda params, checkpoints: SimpleNamespace(config=SimpleNamespace(epochs=EPOCH_COUNT)),
        score_epoch=score_epoch,
    )
    return Study.load(config)


def simulate_epochs(study, trial, score, epochs=range(1, EPOCH_COUNT + 1), is_rejected=False, labels=(0, 0, 0)):
    for epoch in epochs:
        metrics = {"score": score + epoch / 1000, "rejected": is_rejected}
        result = EpochResult(epoch=epoch, metrics=metrics, time=0, last=epoch == EPOCH_COUNT)
        trial.checkpoints.save_checkpoint(epoch, EpochFile.WEIGHTS, {})
        trial.checkpoints.commit_epoch(result, {"classes": np.array(labels)[:, None], "probs": np.ones((3, 1))})
        if not study.report_epoch(trial, result):
            break
    return trial


def run_pending_trials(study):
    while trial := study.ask():
        simulate_epochs(study, trial, score=trial.params["adapt.alpha"])
    return [(trial.params, trial.status, len(trial.candidates)) for trial in study.trials]


def test_first_trial_has_defaults_and_worse_trial_is_pruned_at_first_rung(tmp_path):
    study = load_study(tmp_path, 3)
    trials = [simulate_epochs(study, study.ask(), score) for score in (0.5, 0.1, 0.9)]
    assert trials[0].params["adapt.lambda1"] == 4.0
    assert [len(trial.candidates) for trial in trials] == [5, 1, 5]
    assert study.count_trials_by_state() == {"finished": 2, "pruned": 1, "failed": 0}
    assert study.get_best_trial() is trials[2]
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.pt")] == [
        "trial-0002/epoch-005.weights.pt"
    ]
    assert study.ask() is None


def test_rejected_running_and_failed_trials_are_not_selected(tmp_path):
    study = load_study(tmp_path, 4)
    accepted_trial = simulate_epochs(study, study.ask(), 0.1)
    simulate_epochs(study, study.ask(), 0.9, is_rejected=True)
    simulate_epochs(study, study.ask(), 0.9, epochs=[1])
    failed_trial = simulate_epochs(study, study.ask(), 0.95, epochs=[1])
    study.finish_trial(failed_trial, TrialState.FAILED, failure=FailureKind.DIVERGENCE)
    assert study.get_best_trial() is accepted_trial


def test_extended_study_equals_uninterrupted_study(tmp_path):
    run_pending_trials(load_study(tmp_path / "extended", 6))
    extended = run_pending_trials(load_study(tmp_path / "extended", 10))
    assert extended == run_pending_trials(load_study(tmp_path / "baseline", 10))
    assert len({params["adapt.lr"] for params, _, _ in extended}) == 10


def test_interrupted_trial_resumes_and_repeated_epochs_are_ignored(tmp_path):
    study = load_study(tmp_path, 1)
    simulate_epochs(study, study.ask(), 0.5, epochs=[1, 2, 3])
    study = load_study(tmp_path, 1)
    trial = simulate_epochs(study, study.ask(), 0.5)
    assert [candidate.epoch for candidate in trial.candidates] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("failure", FailureKind)
def test_failed_trial_is_retried_unless_it_diverged(tmp_path, failure):
    study = load_study(tmp_path, 1)
    trial = simulate_epochs(study, study.ask(), 0.5, epochs=[1, 2])
    study.finish_trial(trial, TrialState.FAILED, "the word diverged is irrelevant", failure)
    assert study.pending_trial_count == 0
    retried_trial = load_study(tmp_path, 1).ask()
    if failure is FailureKind.DIVERGENCE:
        assert retried_trial is None
    else:
        assert retried_trial.params == trial.params
        assert len(retried_trial.checkpoints.read_epoch_results()) == 2


def test_expired_deadline_prunes_running_trial_and_starts_no_other(tmp_path):
    study = load_study(tmp_path, 10)
    study.deadline = 0
    trial = simulate_epochs(study, study.ask(), 0.5)
    assert (trial.status, len(trial.candidates), study.ask()) == (TrialState.PRUNED, 1, None)


def test_ensemble_rule_selects_majority_over_highest_score(tmp_path):
    study = load_study(tmp_path, 3, "ensemble")
    for score, labels in ((0.1, (0, 1, 0)), (0.2, (0, 1, 1)), (0.9, (1, 0, 1))):
        simulate_epochs(study, study.ask(), score, labels=labels)
    assert study.get_best_trial().number == 1
    assert len(list(tmp_path.rglob("*.pt"))) == 3
