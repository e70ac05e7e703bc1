"""Fused attention, and the rotation of its queries and keys."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np
from onnx import TensorProto

from eopt.ir.elements import byte_size
from eopt.ir.graph import UNKNOWN, Node, Op, Shape, TensorType
from eopt.ir.ops.drafts import Draft, DrawnTensor, Misfit, Request
from eopt.ir.ops.elementwise import SameShape
from eopt.ir.ops.normalizations import SOFTMAX_EFFORT
from eopt.ir.ops.records import Operator, Shapes, Types, microsoft, record
from eopt.ir.ops.site import Site, UnprovenError
from eopt.ir.ops.traits import CONTRIBUTED, LAYER
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim


def _by_head(shape: Shape, heads: int) -> Shape:
    """As batch, heads, sequence and head size."""
    return shape if len(shape) == 4 else (shape[0], heads, shape[1], dims.floordiv(shape[2], heads))


def _operand(inputs: Types, slot: int) -> TensorType:
    return inputs[slot] if slot < len(inputs) else UNKNOWN


def _past(cache: TensorType) -> int:
    return cache.sizes[-2] if cache.sizes else 0


def _draw_heads(draft: Draft) -> tuple[int, int, int]:
    """Sets the attributes that the runtime's own operators share, and gives the shape of the queries."""
    batch, heads, length = sorted(size or 1 for size in draft.shape([3]))
    draft.attribute("unidirectional", 0, 0, 1)
    return batch, length, draft.attribute("num_heads", heads) * draft.choices.choice([16, 64])


def _padding(draft: Draft, batch: int, queries: int, keys: int) -> Request:
    """The keys that count: as lengths, by key, or by query and key."""
    lengths = np.array(draft.choices.choices(range(1, keys + 1), k=batch * queries)).reshape(batch, queries)
    seen = np.arange(keys) < lengths[..., None]
    return Request.of(draft.choices.choice([lengths[:, 0], seen[:, 0], seen]), TensorProto.INT32)


def _bias_of_weights(draft: Draft, q: DrawnTensor, keys: int) -> Request:
    leading = (draft.choices.choice([1, size]) for size in (q.shape[0], draft.attribute("num_heads", 1) or 1))
    return q.like((*leading, q.shape[1], keys))


@record(
    "Attention-25",
    LAYER,
    attributes="is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision",
    named_only={"left_window_size": -1, "right_window_size": -1},
)
class Attention(Operator):
    past_slot, presents = 4, range(1, 3)

    def needs_results(self, has_operand: Sequence[bool], wanted: Sequence[bool]) -> Collection[int]:
        """A kernel appends to the past in the present, and gives keys and values together or not at all."""
        has_cache = any(has_operand[self.past_slot : self.past_slot + 1]) or any(wanted[1:3])
        return self.presents if has_cache else ()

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

    def scores(self, op: Op, inputs: Types) -> tuple[int, int, int, int]:
        """The shape of the attention weights: batch, heads, queries and keys."""
        query = inputs[0].sizes
        heads = query[1] if len(query) == 4 else op.get("q_num_heads")
        return query[0], heads, query[-2], inputs[1].sizes[-2] + _past(_operand(inputs, 4))

    def multiply_adds(self, op: Op, inputs: Types, elements: int) -> float | None:
        packed = 3 if len(inputs[0].sizes) == 5 else 1  # the keys and values may come with the queries
        return 2 * inputs[0].elements // packed * self.scores(op, inputs)[3]

    def lanes(self, op: Op, inputs: Types) -> int:
        return math.prod(self.scores(op, inputs)[:2])

    def overhead(self, op: Op, inputs: Types, result: TensorType, has_stored_weight: bool) -> float:
        return SOFTMAX_EFFORT * math.prod(self.scores(op, inputs))

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """All the weights, and a mask unless the one that is given can be added as it is."""
        scores, mask = self.scores(op, inputs), _operand(inputs, 3)
        is_made = op.get("is_causal") or mask.dtype == TensorProto.BOOL
        masked = math.prod((*mask.sizes[:-2], *scores[2:])) if is_made else 0
        widened_head = math.prod(scores[2:]) * (result.dtype == TensorProto.FLOAT16)
        return byte_size(result.dtype, math.prod(scores) + masked) + byte_size(
            TensorProto.FLOAT, widened_head
        )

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
        draft.attribute("is_causal", 0, 0, 1)
        past = (batch, heads, draft.shape([1])[0] or 1, width)
        if draft.operand(4, q.like(past), chance=0.3):
            keys += draft.required(5, q.like(past)).shape[2]
        masked = (*draft.broadcast((batch, heads * groups), may_grow=False), queries, keys)
        draft.operand(3, Request(draft.choices.choice([q.type.dtype, TensorProto.BOOL]), masked))


_MASKING = "mask_filter_value num_heads scale unidirectional"


@record(
    microsoft("Attention"),
    CONTRIBUTED,
    LAYER,
    attributes=f"{_MASKING} do_rotary qkv_hidden_sizes rotary_embedding_dim",
)
class ProjectingAttention(Attention):
    mask_slot, presents = 3, range(1, 2)

    def extends_in_place(self, node: Node) -> bool:
        return bool(node.op.get("past_present_share_buffer"))

    def scores(self, op: Op, inputs: Types) -> tuple[int, int, int, int]:
        batch, length, _ = inputs[0].sizes
        return batch, op.get("num_heads"), length, length + _past(_operand(inputs, self.past_slot))

    def multiply_adds(self, op: Op, inputs: Types, elements: int) -> float | None:
        return inputs[0].elements * inputs[1].sizes[1] + 2 * elements * self.scores(op, inputs)[3]

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """The queries, keys and values, the weights, a mask, and the result by head."""
        batch, heads, queries, keys = self.scores(op, inputs)
        is_masked = op.get("unidirectional") or _operand(inputs, self.mask_slot).dtype
        rows = inputs[1].sizes[1] + keys * (heads + bool(is_masked))
        return byte_size(result.dtype, batch * queries * rows) + result.nbytes

    def shape(self, site: Site) -> Shapes:
        sizes = site.op.get("qkv_hidden_sizes")
        (batch, length, _), heads = site.shape(), site.op.get("num_heads")
        width = sizes[2] if sizes else dims.floordiv(site.shape(1)[1], 3)
        total = site.shape(self.past_slot)[3] if site.has(self.past_slot) else 0
        total += 0 if site.op.get("past_present_share_buffer") else length
        return [(batch, length, width), (2, batch, heads, total, dims.floordiv(width, heads))]

    def draw(self, draft: Draft) -> None:
        batch, length, width = _draw_heads(draft)
        is_quantized, bias = self.name == "QAttention", Request(draft.dtype, (3 * width,))
        x = draft.required(
            0, Request(TensorProto.UINT8 if is_quantized else draft.dtype, (batch, length, width))
        )
        draft.all_of(
            1, x.like((width, 3 * width)), bias, *[Request.of(0.5, draft.dtype)] * (2 * is_quantized)
        )
        draft.operand(self.mask_slot, _padding(draft, batch, length, length))
        if not is_quantized:
            draft.operand(5, _bias_of_weights(draft, x, length), chance=0.3)


@record(
    microsoft("QAttention"), CONTRIBUTED, LAYER, attributes=_MASKING, dtypes=lambda site: [site.dtype(2)] * 2
)
class QuantizedAttention(ProjectingAttention):
    mask_slot, past_slot = 5, 8


@record(microsoft("MultiHeadAttention"), CONTRIBUTED, LAYER, attributes=_MASKING)
class MultiHeadAttention(Attention):
    past_slot = 6

    def extends_in_place(self, node: Node) -> bool:
        """The length of the past is an operand only if its buffer is longer."""
        return any(node.inputs[8:])

    def scores(self, op: Op, inputs: Types) -> tuple[int, int, int, int]:
        batch, queries = inputs[0].sizes[:2]
        key = _operand(inputs, 1).sizes
        keys = key[2 if len(key) == 4 else 1] if key else queries
        return batch, op.get("num_heads"), queries, keys + _past(_operand(inputs, 6))

    def workspace_for(self, op: Op, inputs: Types, outputs: Types) -> int:
        """The operands by head. Without a mask, a bias on the weights or a cache, it holds no weights."""
        batch, heads, queries, keys = self.scores(op, inputs)
        result, by_head = outputs[0], sum(tensor.nbytes for tensor in inputs[:3])
        is_masked = bool(op.get("unidirectional") or _operand(inputs, 4).dtype)
        if not is_masked and not any(tensor.dtype for tensor in (*inputs[5:], *outputs[1:])):
            return by_head
        return by_head + result.nbytes + byte_size(result.dtype, batch * queries * keys * (heads + is_masked))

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

    def draw(self, draft: Draft) -> None:
        batch, length, width = (q := draft.first(shape=_draw_heads(draft))).shape
        draft.all_of(1, q.like(q.shape), q.like(q.shape))
        draft.operand(3, q.like((3 * width,)), chance=0.3)
        heads, keys = draft.attribute("num_heads", 1), length
        if draft.operand(6, past := q.like((batch, heads, length, width // heads)), chance=0.3):
            keys += draft.required(7, past).shape[2]
        draft.operand(4, _padding(draft, batch, length, keys), chance=0.3)
        draft.operand(5, _bias_of_weights(draft, q, keys), chance=0.3)


@record(
    microsoft("GroupQueryAttention"),
    CONTRIBUTED,
    LAYER,
    attributes="""do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale smooth_softmax
    softcap""",
    dtypes=lambda site: [site.dtype(0), *[site.dtype(3, site.dtype(0))] * 2],
)
class GroupQueryAttention(Attention):
    def extends_in_place(self, node: Node) -> bool:
        return any(node.inputs[3:5])

    def needs_results(self, has_operand: Sequence[bool], wanted: Sequence[bool]) -> Collection[int]:
        return self.presents

    def scores(self, op: Op, inputs: Types) -> tuple[int, int, int, int]:
        batch, queries, _ = inputs[0].sizes
        return batch, op.get("num_heads"), queries, queries + _past(inputs[3])

    def workspace(self, op: Op, inputs: Types, result: TensorType) -> int:
        """The operands by head. Only its plainest float32 form does without the weights."""
        is_plain = not (op.get("softcap") or op.get("smooth_softmax", 0) > 0 or _operand(inputs, 11).dtype)
        scores = 0 if is_plain and result.dtype == TensorProto.FLOAT else math.prod(self.scores(op, inputs))
        return sum(tensor.nbytes for tensor in inputs[:3]) + byte_size(TensorProto.FLOAT, scores)

    def shape(self, site: Site) -> Shapes:
        batch, queries, width = site.shape()
        heads, shared = site.op.get("num_heads"), site.op.get("kv_num_heads")
        size = dims.floordiv(width, heads if site.has(1) else heads + 2 * shared)
        past = site.shape(3) if site.has(3) else (batch, shared, 0, size)
        if not site.op.get("kv_cache_bit_width"):
            site.equal.append((past[3], size))
        cache = (batch, shared, site.guess(past[2] + queries, follows=True), past[3])
        return [(batch, queries, heads * size), cache, cache]

    def draw(self, draft: Draft) -> None:
        batch, length, width = (q := draft.first(shape=_draw_heads(draft))).shape
        heads = draft.attribute("num_heads", 1)
        key = q.like((batch, length, width // heads * draft.attribute("kv_num_heads", 1, heads)))
        draft.all_of(1, key, key)
        draft.all_of(
            5, Request.of([length - 1] * batch, TensorProto.INT32), Request.of(length, TensorProto.INT32)
        )


@record(
    microsoft("RotaryEmbedding"),
    CONTRIBUTED,
    LAYER,
    attributes="interleaved num_heads rotary_embedding_dim scale",
)
class RotationByPosition(SameShape):
    def draw(self, draft: Draft) -> None:
        batch, heads, length, half = (size or 1 for size in draft.shape([4]))
        x = draft.first(shape=(batch, heads, length, 2 * half))
        places = draft.choices.choices(range(length), k=batch * length)
        ids = draft.choices.choice([[0], [places[row::batch] for row in range(batch)]])
        draft.all_of(1, Request.of(ids), *[x.like((length, half))] * 2)


@record("RotaryEmbedding-23", attributes="interleaved num_heads rotary_embedding_dim")
class RotaryEmbedding(SameShape):
    def draw(self, draft: Draft) -> None:
        batch, heads, length, half = (size or 1 for size in draft.shape([4]))
        x = draft.first(shape=(batch, heads, length, 2 * half))
        places = draft.choices.choices(range(length), k=batch * length)
        has_ids = draft.operand(3, Request.of([places[row::batch] for row in range(batch)]))
        for slot in (1, 2):
            draft.required(slot, x.like((length, half) if has_ids else (batch, length, half)))
