"""EnsV: scores each candidate by its agreement with the mean prediction of an ensemble."""

from collections.abc import Iterable

import numpy as np

from raysfda.models.predictions import CLASSES_ARRAY, PROBS_ARRAY

TopKPredictions = dict[str, np.ndarray]  # See `Predictions.to_top_k`.


def compute_ensemble_agreement(
    voters: Iterable[TopKPredictions],
    candidates: Iterable[TopKPredictions],
) -> list[float]:
    """Return the fraction of images on which each candidate agrees with the ensemble.

    Both iterables are consumed one item at a time, so memory is independent of their lengths.

    Args:
        voters: The predictions whose probabilities are summed to form the ensemble.
        candidates: The predictions to score, on the same N images.
    """
    summed_probs = np.zeros((1, 1), dtype=np.float32)  # Padded to (N, K) as classes appear.
    for voter in voters:
        classes = voter[CLASSES_ARRAY]
        missing_rows = len(classes) - len(summed_probs)
        missing_columns = max(0, int(classes.max()) + 1 - summed_probs.shape[1])
        summed_probs = np.pad(summed_probs, [(0, missing_rows), (0, missing_columns)])
        summed_probs[np.arange(len(classes))[:, None], classes] += voter[PROBS_ARRAY]
    labels = summed_probs.argmax(1)
    return [float((candidate[CLASSES_ARRAY][:, 0] == labels).mean()) for candidate in candidates]
