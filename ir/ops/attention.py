"""Fused attention, and the rotation of its queries and keys."""

from __future__ import annotations

from eopt.ir.graph import Op, Shape
from eopt.ir.ops.drafts import Draft, Misfit, Request
from eopt.ir.ops.elementwise import SameShape
from eopt.ir.ops.records import Operator, Shapes, Types, microsoft, record
from eopt.ir.ops.site import Site, UnprovenError
from eopt.ir.ops.traits import LAYER
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim


def _by_head(shape: Shape, heads: int) -> Shape:
    """As batch, heads, sequence and head size."""
    return shape if len(shape) == 4 else (shape[0], heads, shape[1], dims.floordiv(shape[2], heads))


@record(
    "Attention-25",
    LAYER,
    attributes="is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision",
    named_only="left_window_size right_window_size",
)
class Attention(Operator):
    def shape(self, site: Site) -> Shapes:
        batch, heads, queries, _ = _by_head(site.shape(0), site.op.get("q_num_heads"))
        key, value = (_by_head(site.shape(slot), site.op.get("kv_num_heads")) for slot in (1, 2))
        total = key[2] + (site.shape(4)[2] if site.has(4) else 0)
        result = (
            (batch, heads, queries, value[3])
            if len(site.shape()) == 4
            else (batch, queries, heads * value[3])
        )
        caches: list[Shape | None] = [(batch, cache[1], total, cache[3]) for cache in (key, value)]
        return [result, *caches, (batch, heads, queries, total)]

    def multiply_adds(self, op: Op, inputs: Types, elements: int) -> float | None:
        return 2 * inputs[0].elements * inputs[1].sizes[-2] if len(inputs[1].sizes) > 2 else None

    def draw(self, draft: Draft) -> None:
        batch, heads, queries, keys, width = (size or 1 for size in draft.shape([5]))
        groups = draft.choices.choice([1, 1, 2])
        if is_packed := draft.attribute("q_num_heads", None, heads * groups):
            draft.attribute("kv_num_heads", heads)
            q = draft.first(shape=(batch, queries, heads * groups * width))
            shape: tuple[int, ...] = batch, keys, heads * width
        else:
            q, shape = draft.first(shape=(batch, heads * groups, queries, width)), (batch, heads, keys, width)
        if q.rank != (3 if is_packed else 4):
            raise Misfit
        draft.required(1, q.like(shape))
        draft.required(2, q.like(shape))
        draft.operand(3, q.like((*draft.broadcast((batch, heads * groups), may_grow=False), queries, keys)))


@record(microsoft("Attention"), LAYER)
@record(microsoft("QAttention"), LAYER, dtypes=lambda site: [site.dtype(2)])
class ProjectingAttention(Attention):
    def shape(self, site: Site) -> Shapes:
        sizes = site.op.get("qkv_hidden_sizes")
        return [(*site.shape()[:2], sizes[2] if sizes else dims.floordiv(site.shape(1)[1], 3))]


@record(microsoft("MultiHeadAttention"), LAYER)
class MultiHeadAttention(Attention):
    def shape(self, site: Site) -> Shapes:
        query, heads = site.shape(), site.op.get("num_heads")
        if len(query) != 3 or not site.has(2):
            raise UnprovenError
        key, value = (_by_head(site.shape(slot), heads) for slot in (1, 2))
        total: Dim = key[2] + (site.shape(6)[2] if site.has(6) else 0)
        if site.has(8) or len(site.shape(1)) == 4:  # the cache may be a buffer that is filled in place
            total = site.guess(total)
        caches: list[Shape | None] = [(query[0], heads, total, cache[3]) for cache in (key, value)]
        return [(*query[:2], heads * value[3]), *caches]


@record(
    microsoft("GroupQueryAttention"),
    LAYER,
    dtypes=lambda site: [site.dtype(0), *[site.dtype(3, site.dtype(0))] * 2],
)
class GroupQueryAttention(Attention):
    def shape(self, site: Site) -> Shapes:
        batch, queries, width = site.shape()
        heads, shared = site.op.get("num_heads"), site.op.get("kv_num_heads")
        size = dims.floordiv(width, heads if site.has(1) else heads + 2 * shared)
        past = site.shape(3) if site.has(3) else (batch, shared, 0, size)
        cache = (batch, shared, site.guess(past[2] + queries, follows=True), past[3])
        return [(batch, queries, heads * size), cache, cache]


@record(microsoft("RotaryEmbedding"))
class RotationByPosition(SameShape):
    pass


@record("RotaryEmbedding-23", attributes="interleaved num_heads rotary_embedding_dim")
class RotaryEmbedding(SameShape):
    def draw(self, draft: Draft) -> None:
        batch, heads, length, half = (size or 1 for size in draft.shape([4]))
        x = draft.first(shape=(batch, heads, length, 2 * half))
        places = draft.choices.choices(range(length), k=batch * length)
        has_ids = draft.operand(3, Request.of([places[row::batch] for row in range(batch)]))
        for slot in (1, 2):
            draft.required(slot, x.like((length, half) if has_ids else (batch, length, half)))
