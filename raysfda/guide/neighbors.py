"""Exact nearest neighbors by cosine similarity, in O(N) memory."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_ELEMENTS = 1 << 24


def l2_normalize(features: Tensor) -> Tensor:
    return F.normalize(features, dim=1)


def iterate_similarity_chunks(
    queries: Tensor,
    bank: Tensor,
    self_indices: Tensor,
) -> Iterator[Tensor]:
    """Yield consecutive row chunks of the (Q, N) matrix `queries @ bank.T`.

    Args:
        queries: (Q, D) vectors.
        bank: (N, D) vectors.
        self_indices: (Q,) index of each query in `bank`. That similarity is set to −∞.
    """
    chunk_size = max(1, CHUNK_ELEMENTS // len(bank))
    chunks = zip(queries.split(chunk_size), self_indices.split(chunk_size), strict=True)
    for chunk, indices in chunks:
        yield (chunk @ bank.T).scatter_(1, indices[:, None], -torch.inf)


@torch.no_grad()
def find_nearest_neighbors(
    bank: Tensor,
    neighbor_count: int,
    query_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the cosine similarities and indices of each query's neighbors, nearest first.

    Args:
        bank: (N, D) L2-normalized vectors.
        neighbor_count: The number of columns in both results, limited to N − 1. A query is its own
            neighbor only if N is 1.
        query_indices: (Q,) rows of `bank` to query. The default is all rows.
    """
    if query_indices is None:
        query_indices = torch.arange(len(bank), device=bank.device)
    query_count = len(query_indices)
    if len(bank) == 1:
        return bank.new_ones(query_count, 1), torch.zeros_like(query_indices)[:, None]
    neighbor_count = min(neighbor_count, len(bank) - 1)
    # Preallocated: small results between large chunks would fragment the heap to O(N²) bytes.
    cosines = bank.new_empty(query_count, neighbor_count)
    indices = query_indices.new_empty(query_count, neighbor_count)
    start = 0
    for chunk in iterate_similarity_chunks(bank[query_indices], bank, query_indices):
        stop = start + len(chunk)
        cosines[start:stop], indices[start:stop] = chunk.topk(neighbor_count)
        start = stop
    return cosines, indices
