"""The search distribution of one key, as a recipe declares it."""

import warnings
from typing import Annotated, Any, Self

import optuna
from pydantic import Field, model_validator

from raysfda.config.options import as_list
from raysfda.settings import Settings


class SearchDistribution(Settings):
    """Exactly one of the four kinds, with an optional condition on other keys."""

    log: tuple[float, float] | None = None
    linear: tuple[float, float] | None = None
    integer: tuple[int, int] | None = None
    choice: Annotated[tuple[Any, ...], Field(min_length=1)] | None = None
    when: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if sum(kind is not None for kind in (self.log, self.linear, self.integer, self.choice)) != 1:
            raise ValueError("a range is exactly one of log, linear, integer and choice, as in {log: [0.001, 0.1]}")
        if self.choice is None and self.extreme_values[0] >= self.extreme_values[1]:
            raise ValueError("the lower bound must come first and be below the upper bound")
        if self.log and self.log[0] <= 0:
            raise ValueError("a log range must lie above 0")
        return self

    @property
    def extreme_values(self) -> tuple[Any, ...]:
        """The bounds or the choices. If they are valid, so is every sample."""
        return self.choice or self.log or self.linear or self.integer or ()

    def is_active(self, values: dict[str, Any]) -> bool:
        """Return whether `values` satisfies the `when` condition."""
        return all(values.get(key) in as_list(expected) for key, expected in self.when.items())

    def clamp_value(self, value: Any) -> Any:
        """Return the closest value to `value` that this distribution can produce."""
        if self.choice:
            return value if value in self.choice else self.choice[0]
        low, high = self.extreme_values
        return min(max(value, low), high) if isinstance(value, int | float) else low

    def suggest_value(self, trial: optuna.Trial, name: str) -> Any:
        if self.choice:
            # Optuna warns that a database cannot store list choices, but this study is in memory.
            with warnings.catch_warnings(action="ignore"):
                return trial.suggest_categorical(name, self.choice)
        if self.integer:
            return trial.suggest_int(name, *self.integer)
        return trial.suggest_float(name, *self.extreme_values, log=self.log is not None)
