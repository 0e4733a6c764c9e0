"""One study: Optuna's TPE sampler and ASHA pruner over trials whose directories are the only stored state.

The Optuna study is in memory and is replayed from those directories, so the two cannot disagree after a crash.
"""

import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import optuna

from raysfda.config.recipe import KeyGroup, Params, Recipe
from raysfda.search.rules import SelectionRule
from raysfda.search.trial import TRIAL_PREFIX, Candidate, FailureKind, Trial, TrialState, load_trials
from raysfda.storage import StoragePath
from raysfda.training.checkpoints import CheckpointManager, EpochResult
from raysfda.training.job import Job

STARTUP_TRIAL_COUNT = 5  # Trials before TPE replaces random sampling.
REJECTION_PENALTY = 1e6  # Subtracted from a rejected candidate's score.
_OPTUNA_STATES = {
    TrialState.FINISHED: optuna.trial.TrialState.COMPLETE,
    TrialState.PRUNED: optuna.trial.TrialState.PRUNED,
    TrialState.FAILED: optuna.trial.TrialState.FAIL,
}

optuna.logging.set_verbosity(optuna.logging.ERROR)


@dataclass(frozen=True, kw_only=True)
class StudyConfig:
    directory: StoragePath
    recipe: Recipe
    key_group: KeyGroup
    trial_count: int
    rule: SelectionRule
    make_job: Callable[[Params, CheckpointManager], Job]
    score_epoch: Callable[[Trial, EpochResult], Candidate]
    on_trial_update: Callable[[Trial], None] = lambda trial: None


class Study:
    """Create one with `Study.load`."""

    def __init__(self, config: StudyConfig, default_params: Params, optuna_study: optuna.Study) -> None:
        self.config = config
        self.deadline = float("inf")  # On the clock of `time.monotonic`.
        self.baselines: list[Trial] = []
        self.trials: list[Trial] = []
        self._default_params = default_params
        self._optuna_study = optuna_study
        self._optuna_trials: dict[int, optuna.Trial] = {}  # The running ones, by trial number.
        self._resumable_trials: deque[Trial] = deque()
        self._leading_trial: Trial | None = None

    @classmethod
    def load(cls, config: StudyConfig) -> "Study":
        """Replay the trials in `config.directory`, and queue those that were interrupted or can be retried."""
        default_params = config.recipe.get_default_params(config.key_group)
        pruning = config.recipe.make_config().pruning
        epoch_count = config.make_job(default_params, CheckpointManager(config.directory)).config.epochs
        first_rung = max(1, round(pruning.first_cut * epoch_count)) if pruning.first_cut < 1 else 2**31
        pruner = optuna.pruners.SuccessiveHalvingPruner(first_rung, pruning.reduction)
        study = cls(config, default_params, optuna.create_study(direction="maximize", pruner=pruner))
        trials = load_trials(config.directory)
        for trial in trials:
            study._restore_trial(trial)
            config.on_trial_update(trial)
        study._delete_unneeded_weights([trial for trial in trials if trial.status is not TrialState.RUNNING])
        return study

    @property
    def pending_trial_count(self) -> int:
        """The number of trials that `ask` has yet to return."""
        # With no searched key, all trials would be identical.
        trial_count = self.config.trial_count if self._default_params and not self._is_past_deadline else 1
        return len(self._resumable_trials) + max(0, trial_count - len(self.trials))

    @property
    def _is_past_deadline(self) -> bool:
        return time.monotonic() > self.deadline

    def count_trials_by_state(self) -> dict[str, int]:
        counts = Counter(trial.status for trial in self.trials)
        return {state.value: counts[state] for state in _OPTUNA_STATES}

    def ask(self) -> Trial | None:
        """Return the next trial to run, or None if there is none."""
        if not self.pending_trial_count:
            return None
        if self._resumable_trials:
            return self._resumable_trials.popleft()
        number = len(self.trials)
        # With a seed for each trial, a resumed or extended study never repeats its samples.
        seed = int(np.random.SeedSequence([self.config.recipe.make_config().seed, number]).generate_state(1)[0])
        self._optuna_study.sampler = optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIAL_COUNT, seed=seed)
        params = self._start_optuna_trial(number, None if number else self._default_params)
        trial = Trial(directory=self.config.directory / f"{TRIAL_PREFIX}{number:04d}", number=number, params=params)
        trial.save()
        self.trials.append(trial)
        self.config.on_trial_update(trial)
        return trial

    def make_job(self, trial: Trial) -> Job:
        return self.config.make_job(trial.params, trial.checkpoints)

    def report_epoch(self, trial: Trial, result: EpochResult) -> bool:
        """Record an epoch, and return whether `trial` continues. Epochs that a restart repeats are ignored."""
        if trial.status is not TrialState.RUNNING:
            return False
        if result.epoch <= len(trial.candidates):
            return True
        trial.device = result.device
        trial.candidates.append(self.config.score_epoch(trial, result))
        should_prune = self._report_to_optuna(trial, result.epoch)
        if result.is_last:
            self.finish_trial(trial, TrialState.FINISHED)
        elif should_prune and trial.number > 0:  # The default parameters always run in full.
            self.finish_trial(trial, TrialState.PRUNED)
        elif self._is_past_deadline:
            self.finish_trial(trial, TrialState.PRUNED, "the time budget expired")
        else:
            trial.checkpoints.delete_stale_checkpoints([trial.best_candidate.epoch], resume_epoch=result.epoch)
            self.config.on_trial_update(trial)
        return trial.status is TrialState.RUNNING

    def finish_trial(
        self, trial: Trial, state: TrialState, reason: str = "", failure: FailureKind | None = None
    ) -> None:
        if trial.status is not TrialState.RUNNING:
            return
        trial.status = state
        trial.reason = reason
        trial.failure = failure
        trial.save()
        self._tell_optuna(trial)
        self._delete_unneeded_weights([trial])
        self.config.on_trial_update(trial)

    def get_best_trial(self) -> Trial | None:
        return self.config.rule.select_trial([trial for trial in self.baselines + self.trials if trial.is_selectable])

    def _restore_trial(self, trial: Trial) -> None:
        if trial.is_baseline:
            self.baselines.append(trial)
            return
        self.trials.append(trial)
        if trial.is_retryable:
            trial.checkpoints.reset_unless_resumable()
            trial.status = TrialState.RUNNING
            trial.reason = ""
            trial.failure = None
        if trial.status is TrialState.RUNNING:
            # The pruner passed every epoch but the last, which the resumed job reports again.
            results = trial.checkpoints.read_epoch_results()[:-1]
            trial.candidates = [self.config.score_epoch(trial, result) for result in results]
            self._resumable_trials.append(trial)
        self._start_optuna_trial(trial.number, trial.params)
        for candidate in trial.candidates:
            self._report_to_optuna(trial, candidate.epoch)
        if trial.status is not TrialState.RUNNING:
            self._tell_optuna(trial)

    def _delete_unneeded_weights(self, ended_trials: Sequence[Trial]) -> None:
        """Retain the weights that the rule can still select, and the checkpoints that a retry resumes from."""
        trials = [*ended_trials, self._leading_trial] if self._leading_trial else ended_trials
        selectable_trials = [trial for trial in trials if trial.is_selectable]
        self._leading_trial = max(selectable_trials, key=lambda trial: trial.sort_key, default=None)
        for trial in trials:
            if trial is self._leading_trial or (self.config.rule.retains_all_weights and trial.is_selectable):
                trial.checkpoints.delete_stale_checkpoints([trial.best_candidate.epoch])
            elif not trial.is_retryable:
                trial.checkpoints.delete_stale_checkpoints()

    def _start_optuna_trial(self, number: int, fixed_params: Params | None) -> Params:
        recipe = self.config.recipe
        if fixed_params is not None:
            optuna_params: Params = {}
            recipe.sample_params(
                self.config.key_group, lambda key, name, *_: optuna_params.setdefault(name, fixed_params[key])
            )
            self._optuna_study.enqueue_trial(optuna_params)
        optuna_trial = self._optuna_study.ask()
        self._optuna_trials[number] = optuna_trial
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return recipe.sample_params(
                self.config.key_group, lambda _, name, distribution, __: distribution.suggest_value(optuna_trial, name)
            )

    def _report_to_optuna(self, trial: Trial, epoch: int) -> bool:
        """Report the best candidate up to `epoch`, and return whether the pruner stops `trial`."""
        best_candidate = max(trial.candidates[:epoch], key=lambda candidate: candidate.sort_key)
        optuna_trial = self._optuna_trials[trial.number]
        optuna_trial.report(_compute_objective_value(best_candidate), epoch)
        return optuna_trial.should_prune()

    def _tell_optuna(self, trial: Trial) -> None:
        value = _compute_objective_value(trial.best_candidate) if trial.status is TrialState.FINISHED else None
        self._optuna_study.tell(self._optuna_trials.pop(trial.number), value, _OPTUNA_STATES[trial.status])


def _compute_objective_value(candidate: Candidate) -> float:
    return candidate.score - REJECTION_PENALTY * bool(candidate.rejection)
