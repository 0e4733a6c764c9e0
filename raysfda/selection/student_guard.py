"""The label-free check that a student has not fallen clearly short of a teacher."""

import numpy as np

MIN_TEACHER_AGREEMENT = 0.8
MAX_GUIDE_AGREEMENT_DROP = 0.05


def describe_student_shortfall(
    student_labels: np.ndarray, teacher_labels: np.ndarray, guide_labels: np.ndarray | None
) -> str | None:
    """Return why the teacher should be used on this target instead of the student, or None.

    The student's accuracy is within its disagreement of the teacher's, so high agreement bounds the loss.
    The guide's labels detect a loss inside that bound.
    """
    agreement = np.mean(student_labels == teacher_labels)
    if agreement < MIN_TEACHER_AGREEMENT:
        return f"it reproduces only {agreement:.0%} of the teacher's predictions"
    if guide_labels is not None:
        drop = np.mean(teacher_labels == guide_labels) - np.mean(student_labels == guide_labels)
        if drop > MAX_GUIDE_AGREEMENT_DROP:
            return f"its agreement with the guide's labels is {100 * drop:.0f} points below the teacher's"
    return None
