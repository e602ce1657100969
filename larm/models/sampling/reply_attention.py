"""The two products by which a reply's newest token attends to the reply's own tokens.

Queries and weights are shaped (entry, query head, ...), and a cache (entry, token, dim). An entry
is one key head of one reply.
"""

import warnings

import torch
from torch import Tensor
from torch.nn import functional as F


class Padded:
    """Reads every entry as far as the longest."""

    def __init__(self, longest: int) -> None:
        self._longest = longest

    def scores(self, query: Tensor, keys: Tensor) -> Tensor:
        return query.bmm(keys[:, : self._longest].float().mT)

    def weighted_sum(self, weights: Tensor, values: Tensor) -> Tensor:
        return weights.bmm(values[:, : self._longest])


class Ragged:
    """Reads each entry to its own length. On a CPU, in fp32, that beats many tiny products."""

    def __init__(self, lengths: Tensor, query_heads: int, capacity: int) -> None:
        is_cached = torch.arange(int(lengths.max())) < lengths[:, None, None]
        is_cached = is_cached.expand(-1, query_heads, -1)
        self._shape = is_cached.shape
        entries, heads, tokens = is_cached.nonzero().unbind(1)
        self._in_cache = entries * capacity + tokens
        self._in_scores = (entries * query_heads + heads) * self._shape[2] + tokens
        self._bounds = F.pad(lengths.repeat_interleave(query_heads).cumsum(0), (1, 0))
        size = (len(lengths) * query_heads, len(lengths) * capacity)
        with warnings.catch_warnings(action="ignore"):  # torch says that this layout is in beta.
            self._pattern = torch.sparse_csr_tensor(
                self._bounds, self._in_cache, torch.zeros(len(tokens)), size, check_invariants=False
            )

    def scores(self, query: Tensor, keys: Tensor) -> Tensor:
        found = torch.sparse.sampled_addmm(self._pattern, query.flatten(0, 1), keys.flatten(0, 1).T)
        return query.new_zeros(self._shape).put_(self._in_scores, found.values())

    def weighted_sum(self, weights: Tensor, values: Tensor) -> Tensor:
        sums = F.embedding_bag(
            self._in_cache,
            values.flatten(0, 1),
            self._bounds[:-1],
            mode="sum",
            per_sample_weights=weights.flatten().index_select(0, self._in_scores),
        )
        return sums.unflatten(0, self._shape[:2])
