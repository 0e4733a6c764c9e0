"""A memory bank of the latest features and probabilities of every target image."""

import torch
from torch import Tensor, nn

from raysfda.guide.neighbors import find_nearest_neighbors, l2_normalize
from raysfda.methods.losses import compute_attraction_loss
from raysfda.models.predictions import Predictions

NON_RECIPROCAL_WEIGHT = 0.1


class MemoryBank(nn.Module):
    features: Tensor  # (N, D), L2-normalized.
    scores: Tensor  # (N, K) probabilities.

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("features", torch.empty(0))
        self.register_buffer("scores", torch.empty(0))

    def replace_all_rows(self, predictions: Predictions) -> None:
        self.features = l2_normalize(predictions.features)
        self.scores = predictions.probs.clone()

    @torch.no_grad()
    def update_rows(self, indices: Tensor, features: Tensor, probs: Tensor) -> None:
        self.features[indices] = l2_normalize(features)
        self.scores[indices] = probs

    def find_neighbors(self, indices: Tensor, count: int) -> Tensor:
        """Return the (..., count) indices of the rows nearest to each of the (...) `indices`."""
        _, neighbor_indices = find_nearest_neighbors(self.features, count, indices.flatten())
        return neighbor_indices.unflatten(0, tuple(indices.shape))

    def compute_nrc_loss(self, probs: Tensor, indices: Tensor, neighbor_count: int, expanded_count: int) -> Tensor:
        """Return NRC's attraction to neighbors and to their neighbors (Yang et al., NeurIPS 2021).

        Args:
            probs: (B, class count) probabilities.
            indices: (B,) bank row of each image.
            neighbor_count: K, the number of neighbors of each image.
            expanded_count: M, the number of neighbors of each neighbor. A neighbor is reciprocal,
                and has weight 1, if the image is among these.
        """
        neighbor_indices = self.find_neighbors(indices, neighbor_count)
        expanded_indices = self.find_neighbors(neighbor_indices, expanded_count)
        is_reciprocal = (expanded_indices == indices[:, None, None]).any(2)
        weights = torch.where(is_reciprocal, 1.0, NON_RECIPROCAL_WEIGHT)
        neighbor_loss = compute_attraction_loss(probs, self.scores[neighbor_indices], weights)
        expanded_probs = self.scores[expanded_indices.flatten(1)]
        return neighbor_loss + compute_attraction_loss(probs, expanded_probs, NON_RECIPROCAL_WEIGHT)
