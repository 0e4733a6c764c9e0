"""Linear probes on frozen features."""

import warnings

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def compute_probe_accuracy(features: np.ndarray, labels: np.ndarray) -> float:
    """Return a linear classifier's 3-fold accuracy, from 0 to 1, on (N, D) `features`."""
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=300))
    folds = KFold(3, shuffle=True, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        return float(np.nanmean(cross_val_score(probe, features, labels, cv=folds)))


def compute_a_distance(features: np.ndarray, other_features: np.ndarray) -> float:
    """Return the A-distance 2(1 − 2ψ), from 0 to 2, between (N, D) and (M, D) features.

    ψ is a linear probe's error at discriminating the first min(N, M) rows of each.
    """
    count = min(len(features), len(other_features))
    combined = np.concatenate([features[:count], other_features[:count]])
    error = 1 - compute_probe_accuracy(combined, np.repeat([0, 1], count))
    return max(0.0, 2 * (1 - 2 * error))
