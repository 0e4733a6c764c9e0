"""Label propagation on a sparse nearest-neighbor graph."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

# A reciprocal edge is added from both ends, so it has six times the weight of another edge.
RECIPROCAL_WEIGHT = 0.6
NON_RECIPROCAL_WEIGHT = 0.2


def build_affinity_matrix(cosines: Tensor, neighbors: Tensor) -> Tensor:
    """Return the sparse symmetric (N, N) matrix S = D^-½·A·D^-½, with edge weights cos³.

    Args:
        cosines: (N, k) similarities to each image's nearest neighbors.
        neighbors: (N, k) indices of those neighbors.
    """
    node_count = len(neighbors)
    nodes = torch.arange(node_count, device=neighbors.device)[:, None].expand_as(neighbors)
    is_reciprocal = (neighbors[neighbors] == nodes[..., None]).any(2)
    factors = torch.where(is_reciprocal, RECIPROCAL_WEIGHT, NON_RECIPROCAL_WEIGHT)
    weights = (cosines.clamp(min=1e-2) ** 3 * factors).flatten().repeat(2)
    edges = torch.stack([nodes.flatten(), neighbors.flatten()])
    edges = torch.cat([edges, edges.flip(0)], dim=1)
    scale = weights.new_zeros(node_count).index_add_(0, edges[0], weights).rsqrt()
    values = weights * scale[edges[0]] * scale[edges[1]]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # CSR support is in beta.
        shape = (node_count, node_count)
        matrix = torch.sparse_coo_tensor(edges, values, shape, check_invariants=False)
        return matrix.coalesce().to_sparse_csr()


def propagate_labels(
    graph: Tensor,
    probs: Tensor,
    alpha: float = 0.9,
    iteration_count: int = 30,
) -> Tensor:
    """Iterate q ← α·S·q + (1 − α)·q₀, and return q with each row normalized to sum to 1.

    Args:
        graph: The (N, N) affinity matrix S.
        probs: The (N, K) initial labels q₀.
        alpha: The weight α of the neighbors' labels.
        iteration_count: The number of iterations.
    """
    labels = probs
    for _ in range(iteration_count):
        labels = torch.addmm(probs, graph, labels, beta=1 - alpha, alpha=alpha)
    return F.normalize(labels, p=1, dim=1)
