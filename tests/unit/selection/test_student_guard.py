import numpy as np
import pytest

from raysfda.selection.student_guard import describe_student_shortfall

TEACHER_LABELS = np.zeros(100, dtype=int)


def make_labels(changed_count):
    return (np.arange(100) < changed_count).astype(int)


@pytest.mark.parametrize(
    ("changed_count", "guide_labels", "expected"),
    [
        (15, None, None),
        (25, None, "it reproduces only 75% of the teacher's predictions"),
        (4, TEACHER_LABELS, None),
        (15, TEACHER_LABELS, "its agreement with the guide's labels is 15 points below the teacher's"),
        (15, make_labels(8), None),
    ],
)
def test_student_shortfall(changed_count, guide_labels, expected):
    assert describe_student_shortfall(make_labels(changed_count), TEACHER_LABELS, guide_labels) == expected
