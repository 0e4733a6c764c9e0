"""The guide: a frozen model's features of the target images, and their nearest-neighbor graph."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from raysfda.guide.neighbors import find_nearest_neighbors, l2_normalize
from raysfda.guide.propagation import build_affinity_matrix, propagate_labels
from raysfda.models.backbones import ImageSize
from raysfda.settings import Settings

NEIGHBOR_COUNT = 10
CENTROID_TEMPERATURE = 0.05
REFINEMENT_ITERATIONS = 3
SOURCE_AS_GUIDE = "source"

# Array names in guide.npz. They are a stored format.
_FEATURES_ARRAY = "features"
_COSINES_ARRAY = "cosines"
_NEIGHBORS_ARRAY = "neighbours"


class GuideSettings(Settings):
    model: str = "vit_small_patch14_dinov2.lvd142m"
    """A timm name or a directory with config.json and weights; several, joined by `+`; or `source`
    for the source model's own backbone. Loaded only if the method or the score uses a guide."""
    image_size: ImageSize = 224
    """Side length of the guide's input images, in pixels."""


def center_and_normalize(features: Tensor) -> Tensor:
    """Subtract the mean row from (N, D) `features`, then scale each row to unit length."""
    return l2_normalize(features - features.mean(0))


@dataclass(frozen=True)
class Guide:
    features: Tensor  # (N, D), centered and L2-normalized.
    cosines: Tensor  # (N, NEIGHBOR_COUNT) cosine similarities, in descending order.
    neighbours: Tensor  # (N, NEIGHBOR_COUNT) indices, in the same order.

    @classmethod
    def from_features(cls, features: Tensor) -> Self:
        features = center_and_normalize(features.float())
        return cls(features, *find_nearest_neighbors(features, NEIGHBOR_COUNT))

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], device: torch.device) -> Self:
        """Invert `to_arrays`, with the tensors on `device`."""
        return cls(
            features=torch.from_numpy(arrays[_FEATURES_ARRAY]).to(device),
            cosines=torch.from_numpy(arrays[_COSINES_ARRAY]).to(device),
            neighbours=torch.from_numpy(arrays[_NEIGHBORS_ARRAY]).to(device),
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            _FEATURES_ARRAY: self.features.cpu().numpy(),
            _COSINES_ARRAY: self.cosines.cpu().numpy(),
            _NEIGHBORS_ARRAY: self.neighbours.cpu().numpy(),
        }

    @cached_property
    def graph(self) -> Tensor:
        """The sparse (N, N) affinity matrix."""
        return build_affinity_matrix(self.cosines, self.neighbours)

    def propagate_probs(self, probs: Tensor) -> Tensor:
        """Smooth (N, K) `probs` over the graph. This assumes no class distribution."""
        return propagate_labels(self.graph, probs)

    def refine_labels(self, probs: Tensor, prior_weight: float) -> Tensor:
        """Return (N, K) soft labels that combine a model's classes with the guide's clusters.

        Each iteration computes a centroid for each class and reassigns the images.

        Args:
            probs: A model's (N, K) probabilities.
            prior_weight: The weight of the log of each class's estimated frequency. It stops a rare
                or absent class from splitting a frequent one, but preserves the model's class bias.
        """
        labels = self.propagate_probs(probs)
        log_probs = labels.clamp_min(1e-12).log_()
        for _ in range(REFINEMENT_ITERATIONS):
            centroids = l2_normalize(labels.T @ self.features)
            log_prior = prior_weight * labels.mean(0).clamp_min(1e-12).log()
            logits = log_probs.addmm(self.features, centroids.T, alpha=1 / CENTROID_TEMPERATURE)
            labels = logits.add_(log_prior).softmax(1)
        return self.propagate_probs(labels)

    def estimate_class_fraction(self, probs: Tensor) -> float:
        """Return the target's effective number of classes divided by K. A balanced target gives 1.

        A biased model's (N, K) `probs` are imbalanced on any target. After refinement without a
        class prior, they remain imbalanced only if the target is.
        """
        labels = self.refine_labels(probs, prior_weight=0.0).argmax(1)
        return math.exp(compute_label_entropy(labels)) / probs.shape[1]


def compute_label_entropy(labels: Tensor) -> float:
    """Return the entropy of the class frequencies in (N,) `labels`, in nats."""
    return torch.special.entr(labels.bincount() / len(labels)).sum().item()


def compute_prior_weight(effective_class_fraction: float) -> float:
    """Return a weight that rises linearly from 0 at a fraction of 0.93 to 1.5 at 0.83."""
    return min(1.5, max(0.0, 15 * (0.93 - effective_class_fraction)))
