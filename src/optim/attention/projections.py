"""Describes which rows of an attention layer's parameters produce each head's queries and keys."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from .. import options
from ..algorithms.muon.layers import is_transposed_linear

Projection: TypeAlias = nn.Module | Tensor | Sequence[Tensor | None]
_SIZE = options.make_integer_option(1)


class RowRange(NamedTuple):
    """Consecutive output features of one projection that share a clipping factor."""

    projection_name: str
    rows: range
    key_head_index: int
    """Query heads that share a key head also share its factor."""
    takes_square_root: bool = True
    """False if the other side of the dot product is not scaled, so that these rows take the full factor."""


class HeadLayout(NamedTuple):
    key_head_count: int
    row_ranges: list[RowRange]


def parse_option(name: str, value: object, option: options.Option) -> Any:
    """Return `value` in its standard form, or raise `ValueError` if `option` does not accept it."""
    values = options.normalize({name: value}, {name: option})
    options.check(values, {name: option})
    return values[name]


def _check_projection(name: str, projection: object) -> None:
    if isinstance(projection, nn.Module):
        if not isinstance(getattr(projection, "weight", None), Tensor):
            raise TypeError(
                f"{name} is a {type(projection).__name__}, which has no `weight`. Pass the linear layer itself, or its "
                "parameters, such as (in_proj_weight, in_proj_bias)."
            )
        return
    items = [item for item in projection if item is not None] if isinstance(projection, tuple | list) else [projection]
    if not items or not all(isinstance(item, Tensor) and item.ndim for item in items):
        raise TypeError(
            f"{name} must be a linear layer, its weight, or a tuple (weight, bias), not {type(projection).__name__}."
        )


def _list_tensors(projection: Projection) -> list[Tensor]:
    if isinstance(projection, Tensor):
        return [projection]
    items = (projection.weight, getattr(projection, "bias", None)) if isinstance(projection, nn.Module) else projection
    return [item for item in items if isinstance(item, Tensor)]


class AttentionProjections(abc.ABC):
    """The projections of one attention layer. A module's parameters are read at each use, as FSDP2 replaces them."""

    has_contiguous_heads = True
    """Whether an even split of the output features, as in tensor parallelism, is an even split of the heads."""

    def __init__(self, projections: dict[str, Projection], num_heads: int, transposed: bool | None) -> None:
        for name, projection in projections.items():
            _check_projection(name, projection)
        self._projections = projections
        self.num_heads: int = parse_option("num_heads", num_heads, _SIZE)
        self._transposed = parse_option("transposed", transposed, options.make_optional(options.FLAG))

    @abc.abstractmethod
    def _make_head_layout(self, feature_counts: dict[str, int]) -> HeadLayout:
        """Return the rows to scale, or raise `ValueError` if the projections' output sizes do not fit the heads."""

    def get_head_layout(self) -> HeadLayout:
        feature_counts = {}
        for name, projection in self._projections.items():
            tensors = self.list_tensors(name)
            if isinstance(projection, nn.Module) and len(list(projection.parameters())) > len(tensors):
                raise ValueError(
                    f"{name} has parameters besides `weight` and `bias`, such as an adapter's, so scaling those two "
                    "would not scale its output; pass the parameters that the output is proportional to"
                )
            sizes = {tensor.shape[self.get_feature_dim(name, tensor)] for tensor in tensors}
            if len(sizes) > 1:
                raise ValueError(
                    f"the tensors of {name} have shapes {[tuple(tensor.shape) for tensor in tensors]}, with different "
                    "numbers of output features; set transposed=True for a weight stored as (in, out)"
                )
            feature_counts[name] = sizes.pop()
        return self._make_head_layout(feature_counts)

    def list_tensors(self, projection_name: str) -> list[Tensor]:
        return _list_tensors(self._projections[projection_name])

    def list_named_tensors(self) -> list[tuple[str, Tensor]]:
        """Return each parameter with the name of its projection. The query's weight is the first."""
        return [(name, tensor) for name in self._projections for tensor in self.list_tensors(name)]

    def get_feature_dim(self, projection_name: str, tensor: Tensor) -> int:
        """Return the dimension of `tensor` that indexes the projection's output features."""
        projection, is_transposed = self._projections[projection_name], self._transposed
        if is_transposed is None:
            is_transposed = isinstance(projection, nn.Module) and is_transposed_linear(projection)
        return tensor.ndim - 1 if is_transposed else 0

    def get_settings(self) -> Hashable:
        """Return everything but the parameters that determines the rows to scale."""
        return type(self).__name__, *(item for item in vars(self).items() if item[0] != "_projections")

    def get_signature(self) -> Hashable:
        """Return a value that is equal for two objects that describe the same rows of the same parameters."""
        return self.get_settings(), *((name, id(tensor)) for name, tensor in self.list_named_tensors())

    def _check_query_size(self, feature_count: int, head_dim: int) -> None:
        if feature_count != self.num_heads * head_dim:
            raise ValueError(
                f"query has {feature_count} output features, but num_heads={self.num_heads} heads of size {head_dim} "
                "need their product; give the sizes of the full layer, also under tensor parallelism"
            )

    def _count_key_heads(self, feature_count: int, features_per_head: int, description: str) -> int:
        count, remainder = divmod(feature_count, features_per_head)
        if count < 1 or remainder or self.num_heads % count:
            raise ValueError(
                f"{description} {feature_count / features_per_head:g} key heads, which is not a divisor of "
                f"num_heads={self.num_heads}; check num_heads, head_dim and transposed"
            )
        return count


def _list_head_ranges(projection_name: str, count: int, start: int, stride: int, length: int) -> list[RowRange]:
    starts = range(start, start + count * stride, stride)
    return [RowRange(projection_name, range(first, first + length), index) for index, first in enumerate(starts)]


class QKProjections(AttentionProjections):
    """Separate query and key projections of multi-head or grouped-query attention, for `clip_attention_logits`.

    The number of key heads follows from the key's size. Consecutive query heads share a key head.

    Args:
        query: the query projection: a linear layer, whose bias is scaled too, or its weight, or (weight, bias).
        key: the key projection, in the same forms.
        num_heads: the number of query heads of the full layer.
        head_dim: the size of one head.
        transposed: whether the weights are stored as (in, out). None is True for transformers' `Conv1D` only.
    """

    def __init__(
        self, query: Projection, key: Projection, *, num_heads: int, head_dim: int, transposed: bool | None = None
    ) -> None:
        super().__init__({"query": query, "key": key}, num_heads, transposed)
        self._head_dim: int = parse_option("head_dim", head_dim, _SIZE)

    def _make_head_layout(self, feature_counts: dict[str, int]) -> HeadLayout:
        head_dim, key_size = self._head_dim, feature_counts["key"]
        self._check_query_size(feature_counts["query"], head_dim)
        count = self._count_key_heads(key_size, head_dim, f"key has {key_size} output features, or")
        query_length = self.num_heads // count * head_dim
        queries = _list_head_ranges("query", count, 0, query_length, query_length)
        return HeadLayout(count, queries + _list_head_ranges("key", count, 0, head_dim, head_dim))


class FusedQKVProjection(AttentionProjections):
    """One projection for the queries, keys and values of multi-head or grouped-query attention.

    It is an argument of `clip_attention_logits`. The number of key heads follows from the projection's size.

    Args:
        qkv: a linear layer, whose bias is scaled too, or its weight, or (weight, bias).
        num_heads: the number of query heads of the full layer.
        head_dim: the size of one query, key or value head.
        interleaved: False if the output is all queries, all keys and then all values, as in GPT-2. True if it is, for
            each key head in turn, its queries, its key and its value, as in GPT-NeoX.
        transposed: whether the weight is stored as (in, out). None is True for transformers' `Conv1D` only.
    """

    def __init__(
        self, qkv: Projection, *, num_heads: int, head_dim: int, interleaved: bool, transposed: bool | None = None
    ) -> None:
        super().__init__({"qkv": qkv}, num_heads, transposed)
        self._head_dim: int = parse_option("head_dim", head_dim, _SIZE)
        self.has_contiguous_heads = parse_option("interleaved", interleaved, options.FLAG)

    def _make_head_layout(self, feature_counts: dict[str, int]) -> HeadLayout:
        head_dim, query_size = self._head_dim, self.num_heads * self._head_dim
        description = f"qkv has {feature_counts['qkv']} output features, of which {query_size} are queries, leaving"
        count = self._count_key_heads(feature_counts["qkv"] - query_size, 2 * head_dim, description)
        query_length = query_size // count
        if self.has_contiguous_heads:
            stride = query_length + 2 * head_dim
            return HeadLayout(count, _list_head_ranges("qkv", count, 0, stride, query_length + head_dim))
        queries = _list_head_ranges("qkv", count, 0, query_length, query_length)
        return HeadLayout(count, queries + _list_head_ranges("qkv", count, query_size, head_dim, head_dim))


class MLAProjections(AttentionProjections):
    """The up-projections of multi-head latent attention (MLA), as in DeepSeek-V3, for `clip_attention_logits`.

    All heads share the rotary key, so it is not scaled, and the rotary query takes the full factor.

    Args:
        query: the projection whose output is, for each head, the non-rotary and then the rotary query, such as
            `q_b_proj`: a linear layer, whose bias is scaled too, or its weight, or (weight, bias).
        key_value: the projection whose output is, for each head, the non-rotary key and then the value, if it has one,
            such as `kv_b_proj`.
        num_heads: the number of heads of the full layer.
        nope_head_dim: the size of the non-rotary part of a head's query and key.
        rope_head_dim: the size of the rotary part.
        transposed: whether the weights are stored as (in, out). None is True for transformers' `Conv1D` only.
    """

    def __init__(
        self,
        query: Projection,
        key_value: Projection,
        *,
        num_heads: int,
        nope_head_dim: int,
        rope_head_dim: int,
        transposed: bool | None = None,
    ) -> None:
        super().__init__({"query": query, "key_value": key_value}, num_heads, transposed)
        self._nope_head_dim: int = parse_option("nope_head_dim", nope_head_dim, _SIZE)
        self._rope_head_dim: int = parse_option("rope_head_dim", rope_head_dim, _SIZE)

    def _make_head_layout(self, feature_counts: dict[str, int]) -> HeadLayout:
        count, nope_dim, rope_dim = self.num_heads, self._nope_head_dim, self._rope_head_dim
        self._check_query_size(feature_counts["query"], nope_dim + rope_dim)
        key_stride, remainder = divmod(feature_counts["key_value"], count)
        if remainder or key_stride < nope_dim:
            raise ValueError(
                f"key_value has {feature_counts['key_value']} output features, which are not num_heads={count} heads "
                f"of at least nope_head_dim={nope_dim}; pass the up-projection, such as kv_b_proj"
            )
        rotary_queries = _list_head_ranges("query", count, nope_dim, nope_dim + rope_dim, rope_dim)
        row_ranges = [row_range._replace(takes_square_root=False) for row_range in rotary_queries]
        row_ranges += _list_head_ranges("query", count, 0, nope_dim + rope_dim, nope_dim)
        return HeadLayout(count, row_ranges + _list_head_ranges("key_value", count, 0, key_stride, nope_dim))
