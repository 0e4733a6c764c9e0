"""The reasons for which the guard rejects a candidate."""

from enum import StrEnum


class RejectionReason(StrEnum):
    """The values are stored in trial.json."""

    COLLAPSE = "collapse"
    CLASS_IMBALANCE = "class_imbalance"
    GUIDE_DISAGREEMENT = "guide_disagreement"

    @property
    def description(self) -> str:
        return {
            RejectionReason.COLLAPSE: "the predictions collapsed onto too few classes",
            RejectionReason.CLASS_IMBALANCE: "the target's classes are imbalanced, and there was no clear gain",
            RejectionReason.GUIDE_DISAGREEMENT: "agreement with the guide's labels fell below the source model's",
        }[self]
