"""Keys that were added after format 1 was released."""

from typing import Any

# For each key, the value that reproduces the behavior from before the key existed. A run directory that has no stored
# value for a key resumes with this value, and the names of source model directories omit a key that has this value.
VALUES_BEFORE_ADDITION: dict[str, Any] = {
    "source.min_steps": 0,
    "source.lr_schedule": "inverse",
    "source.last_stage_lr_ratio": None,
    "adapt.min_steps": 0,
    "adapt.lr_schedule": "inverse",
    "adapt.last_stage_lr_ratio": None,
    "adapt.subsidiary_weight": 1.0,
    "adapt.train_classifier": False,
    "adapt.sticker.fraction": 1.0,
    "adapt.sticker.keep_clean": True,
    "distill.min_steps": 0,
    "distill.lr_schedule": "inverse",
    "distill.last_stage_lr_ratio": None,
}
