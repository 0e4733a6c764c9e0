"""Losses as pure functions.

B is the batch size, K the class count, N the target size and D the feature dimension.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from raysfda.guide.neighbors import iterate_similarity_chunks

_EPSILON = 1e-12


def compute_entropy(probs: Tensor) -> Tensor:
    """Return the (...) entropies of (..., K) probabilities."""
    return -(probs * probs.clamp_min(_EPSILON).log()).sum(-1)


def diversity(probs: Tensor) -> Tensor:
    """Return −H(p̄) of (B, K) probabilities (Kundu et al., ECCV 2022, supplement eq. 4)."""
    return -compute_entropy(probs.mean(0))


def compute_nuclear_norm_loss(probs: Tensor, exact: bool = False) -> Tensor:
    """Return CoNMix's L_NM, the negated mean singular value (Kumar et al., WACV 2023).

    Args:
        probs: (B, K) probabilities.
        exact: False approximates the singular values by the min(B, K) largest column norms.
    """
    if exact:
        return -torch.linalg.svdvals(probs).mean()
    column_norms = torch.linalg.vector_norm(probs, dim=0)
    return -column_norms.topk(min(probs.shape)).values.mean()


def compute_consistency_loss(strong_logits: Tensor, weak_probs: Tensor, target_mean: Tensor) -> Tensor:
    """Return CoNMix's L_cons, a cross-entropy between two views (Kumar et al., WACV 2023).

    Args:
        strong_logits: (B, K) logits of the strong view.
        weak_probs: (B, K) probabilities of the weak view. They receive no gradient.
        target_mean: (K,) mean probabilities of the target. `weak_probs` are rescaled by its ratio
            to their own mean.
    """
    weak_probs = weak_probs.detach()
    soft_labels = weak_probs * target_mean / weak_probs.mean(0).clamp_min(_EPSILON)
    return F.cross_entropy(strong_logits, F.normalize(soft_labels, p=1, dim=1))


def compute_mixup_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return CoNMix's L_MKD (Kumar et al., WACV 2023, supplement eq. 12).

    Args:
        logits: (B, K) logits of the images that `apply_mixup` returned.
        labels: (B,) class indices or (B, K) soft labels of the unmixed images.
        weights: (B,) λ of each image. The preceding image has weight 1 − λ.
    """
    own_losses = F.cross_entropy(logits, labels, reduction="none")
    preceding_losses = F.cross_entropy(logits, labels.roll(1, 0), reduction="none")
    return torch.lerp(preceding_losses, own_losses, weights).mean()


def compute_neighborhood_entropy(
    features: Tensor, bank_features: Tensor, indices: Tensor, temperature: float
) -> Tensor:
    """Return Sticker's L_st (Kundu et al., ECCV 2022, supplement eq. 2 and 3).

    It is the mean entropy of a softmax over each feature's cosine similarities to the bank.

    Args:
        features: (B, D) features.
        bank_features: (N, D) L2-normalized features of the target.
        indices: (B,) bank row of each image, which is excluded from its softmax.
        temperature: The divisor of the similarities.
    """
    queries = F.normalize(features, dim=1) / temperature
    min_logit = torch.finfo(features.dtype).min  # An infinite logit would give a NaN gradient.
    total = features.new_zeros(())
    for logits in iterate_similarity_chunks(queries, bank_features, indices):
        total = total + compute_entropy(logits.clamp_min(min_logit).softmax(1)).sum()
    return total / len(features)


def compute_attraction_loss(probs: Tensor, neighbor_probs: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """Return the batch mean of −Σ_j A_j·s_j·p (Yang et al., NeurIPS 2021 and 2022).

    Args:
        probs: p, (B, K) probabilities.
        neighbor_probs: s, (B, J, K) stored probabilities of each image's J neighbors.
        weights: A, a scalar or (B, J) affinities.
    """
    dot_products = torch.einsum("bk,bjk->bj", probs, neighbor_probs)
    return -(dot_products * weights).sum(1).mean()


def compute_dispersion_loss(probs: Tensor) -> Tensor:
    """Return the batch mean of Σ p·p′ over the other rows p′ (Yang et al., NeurIPS 2022).

    Args:
        probs: p, (B, K) probabilities.
    """
    return (probs * (probs.sum(0) - probs)).sum(1).mean()


def compute_subsidiary_loss(task_logits: tuple[Tensor, ...], labels: Tensor) -> Tensor:
    """Return Sticker's mean cross-entropy over T subsidiary tasks (Kundu et al., ECCV 2022).

    Args:
        task_logits: For each task, (B, class count of the task) logits.
        labels: (B, T) class indices.
    """
    task_losses = [
        F.cross_entropy(logits, task_labels) for logits, task_labels in zip(task_logits, labels.unbind(1), strict=True)
    ]
    return torch.stack(task_losses).mean()
