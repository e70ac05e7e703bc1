"""Shapes of recurrent layers and fused attention."""

from __future__ import annotations

from eopt.ir.graph import Shape
from eopt.ir.ops.site import Site, UnprovenError, shape_of
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim


@shape_of("GRU LSTM RNN", microsoft="DynamicQuantizeLSTM")
def _recurrent(site: Site) -> list[Shape | None]:
    first, second, _ = site.shape()
    directions = 2 if site.op.get("direction") == "bidirectional" else 1
    hidden = site.op.get("hidden_size") or site.shape(2)[-1]
    if site.op.get("layout"):
        return [(first, second, directions, hidden), *[(first, directions, hidden)] * 2]
    return [(first, directions, second, hidden), *[(directions, second, hidden)] * 2]


def _by_head(shape: Shape, heads: int) -> Shape:
    """As batch, heads, sequence and head size."""
    return shape if len(shape) == 4 else (shape[0], heads, shape[1], dims.floordiv(shape[2], heads))


@shape_of("Attention")
def _attention(site: Site) -> list[Shape | None]:
    batch, heads, queries, _ = _by_head(site.shape(0), site.op.get("q_num_heads"))
    key, value = (_by_head(site.shape(slot), site.op.get("kv_num_heads")) for slot in (1, 2))
    total = key[2] + (site.shape(4)[2] if site.has(4) else 0)
    result = (
        (batch, heads, queries, value[3]) if len(site.shape()) == 4 else (batch, queries, heads * value[3])
    )
    caches: list[Shape | None] = [(batch, cache[1], total, cache[3]) for cache in (key, value)]
    return [result, *caches, (batch, heads, queries, total)]


@shape_of(microsoft="Attention QAttention")
def _projecting_attention(site: Site) -> list[Shape | None]:
    sizes = site.op.get("qkv_hidden_sizes")
    return [(*site.shape()[:2], sizes[2] if sizes else dims.floordiv(site.shape(1)[1], 3))]


@shape_of(microsoft="MultiHeadAttention")
def _multi_head_attention(site: Site) -> list[Shape | None]:
    query, heads = site.shape(), site.op.get("num_heads")
    if len(query) != 3 or not site.has(2):
        raise UnprovenError
    key, value = (_by_head(site.shape(slot), heads) for slot in (1, 2))
    total: Dim = key[2] + (site.shape(6)[2] if site.has(6) else 0)
    if site.has(8) or len(site.shape(1)) == 4:  # the cache may be a buffer that is filled in place
        total = site.guess(total)
    caches: list[Shape | None] = [(query[0], heads, total, cache[3]) for cache in (key, value)]
    return [(*query[:2], heads * value[3]), *caches]


@shape_of(microsoft="GroupQueryAttention")
def _group_query_attention(site: Site) -> list[Shape | None]:
    batch, queries, width = site.shape()
    heads, shared = site.op.get("num_heads"), site.op.get("kv_num_heads")
    size = dims.floordiv(width, heads if site.has(1) else heads + 2 * shared)
    past = site.shape(3) if site.has(3) else (batch, shared, 0, size)
    cache = (batch, shared, site.guess(past[2] + queries, follows=True), past[3])
    return [(batch, queries, heads * size), cache, cache]


@shape_of(microsoft="EmbedLayerNormalization")
def _embed_and_normalize(site: Site) -> list[Shape | None]:
    shape = (*site.shape(0), site.shape(2)[1])
    return [shape, shape[:1], shape]
