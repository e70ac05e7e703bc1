"""Recipes for the operators that have weights: products, windows, normalizations and quantizers."""

from __future__ import annotations

from onnx import TensorProto

from eopt.rules.checking.recipes import (
    Draft,
    Misfit,
    Tensor,
    Wish,
    allowed_dtype,
    axis_of,
    broadcast,
    first,
    recipe,
    required,
)

_EQUATIONS = (
    "ij,jk->ik",
    "bij,bjk->bik",
    "bhqd,bhkd->bhqk",
    "ij->ji",
    "bij->bi",
    "ii->i",
    "...ij,...jk->...ik",
)


@recipe("MatMul", "MatMulInteger", "com.microsoft.FusedMatMul")
def _matmul(draft: Draft) -> None:
    wished = draft.wish.shape
    a = first(draft, [1, 2, 2, 2, 3, 3, 4], (*wished[:-1], *draft.shape([1])) if wished else None)
    columns = wished[-1:] if wished else draft.shape([1])
    batch = draft.choices.choice([(), (), broadcast(draft, a.shape[:-2])])
    b = required(
        draft, 1, a.like(draft.choices.choice([(*batch, a.shape[-1], *columns)] * 9 + [a.shape[-1:]]))
    )
    if draft.signature.name == "MatMulInteger":
        draft.operand(2, a.like(()))
        draft.operand(3, b.like(draft.choices.choice([(), b.shape[-1:]])))


@recipe("QLinearMatMul", "QLinearConv")
def _quantized_product(draft: Draft) -> None:
    dtype = draft.choices.choice([TensorProto.UINT8, TensorProto.INT8])
    draft.wish = Wish(dtype)
    if draft.signature.name == "QLinearConv":
        x = _image(draft)
        weight = required(draft, 3, x.like((*draft.shape([1]), x.shape[1], *_window(draft, x))))
        draft.operand(8, Wish(TensorProto.INT32, weight.shape[:1]))
    else:
        x = first(draft, [2, 3, 4])
        batch = draft.choices.choice([(), broadcast(draft, x.shape[:-2])])
        required(draft, 3, x.like((*batch, x.shape[-1], *draft.shape([1]))))
    for scale in (1, 4, 6):
        required(draft, scale, Wish.of(draft.choices.uniform(0.3, 1), TensorProto.FLOAT))
        required(draft, scale + 1, Wish.of(0, dtype))


@recipe("Gemm")
def _gemm(draft: Draft) -> None:
    wished = draft.wish.shape if len(draft.wish.shape or ()) == 2 else None
    rows, columns = wished or draft.shape([2])
    way_a, way_b = (-1 if draft.attribute(name, 0, 0, 1) else 1 for name in ("transA", "transB"))
    a = first(draft, shape=(rows, *draft.shape([1]))[::way_a])
    rows, inner = a.shape[::way_a]
    b = required(draft, 1, a.like((inner, columns)[::way_b]))
    draft.operand(2, a.like(broadcast(draft, (rows, b.shape[::way_b][1]), may_grow=False)))


@recipe("Einsum")
def _einsum(draft: Draft) -> None:
    members = draft.members(0)
    equation = draft.attribute("equation", *(e for e in _EQUATIONS if e.count(",") + 1 == len(members)))
    sizes: dict[str, int] = {}
    for term, letters in zip(members, equation.replace(" ", "").partition("->")[0].split(","), strict=True):
        shape = [sizes.setdefault(letter, draft.shape([1])[0]) for letter in letters.replace("...", ".")]
        draft.member(0, term, Wish(draft.dtype, tuple(draft.choices.choice([s] * 9 + [1]) for s in shape)))


@recipe("Attention")
def _attention(draft: Draft) -> None:
    batch, heads, queries, keys, width = (size or 1 for size in draft.shape([5]))
    groups = draft.choices.choice([1, 1, 2])
    if is_packed := draft.attribute("q_num_heads", None, heads * groups):
        draft.attribute("kv_num_heads", heads)
        q = first(draft, shape=(batch, queries, heads * groups * width))
        shape: tuple[int, ...] = batch, keys, heads * width
    else:
        q, shape = first(draft, shape=(batch, heads * groups, queries, width)), (batch, heads, keys, width)
    if q.rank != (3 if is_packed else 4):
        raise Misfit
    required(draft, 1, q.like(shape))
    required(draft, 2, q.like(shape))
    draft.operand(3, q.like((*broadcast(draft, (batch, heads * groups), may_grow=False), queries, keys)))


@recipe("RotaryEmbedding")
def _rotary(draft: Draft) -> None:
    batch, heads, length, half = (size or 1 for size in draft.shape([4]))
    x = first(draft, shape=(batch, heads, length, 2 * half))
    places = draft.choices.choices(range(length), k=batch * length)
    has_ids = draft.operand(3, Wish.of([places[row::batch] for row in range(batch)]))
    for slot in (1, 2):
        required(draft, slot, x.like((length, half) if has_ids else (batch, length, half)))


def _image(draft: Draft) -> Tensor:
    if len(draft.wish.shape or ()) in (3, 4):
        return first(draft)
    lengths = draft.choices.choice([(1, 2, 3), (3, 4, 5), (7, 8, 9, 12, 13)])
    return first(
        draft, shape=(*draft.shape([2]), *draft.choices.choices(lengths, k=draft.choices.randint(1, 2)))
    )


def _window(draft: Draft, x: Tensor) -> tuple[int, ...]:
    """Sets the attributes that convolutions and pools share, and proposes a kernel."""

    def several(options: list[int], count: int = x.rank - 2) -> tuple[int, ...]:
        return tuple(draft.choices.choices(options, k=count))

    kernel = tuple(draft.choices.randint(1, max(1, min(size, 3))) for size in x.shape[2:])
    draft.attribute("strides", None, several([1]), several([1, 2, 3]))
    draft.attribute("dilations", None, None, several([1]), several([1, 2]))
    if draft.attribute("auto_pad", *["NOTSET"] * 9, "SAME_UPPER", "SAME_LOWER", "VALID") == "NOTSET":
        draft.attribute("pads", None, tuple(draft.choices.randrange(size) for size in kernel * 2))
    return kernel


@recipe("Conv", "ConvInteger", "ConvTranspose")
def _convolution(draft: Draft) -> None:
    x = _image(draft)
    kernel, channels = _window(draft, x), x.shape[1]
    groups = draft.attribute("group", 1, 1, 1, channels or 1)
    results = draft.shape([1])[0] * groups
    is_transposed = draft.signature.name == "ConvTranspose"
    pair = (channels, results // groups) if is_transposed else (results, channels // groups)
    weight = required(draft, 1, x.like((*pair, *kernel)))
    draft.attribute("kernel_shape", None, weight.shape[2:])
    if draft.signature.name == "ConvInteger":
        draft.operand(2, x.like(()))
        draft.operand(3, weight.like(()))
    else:
        draft.operand(2, x.like([weight.shape[1] * groups if is_transposed else weight.shape[0]]))


@recipe("AveragePool", "MaxPool", "LpPool")
def _pool(draft: Draft) -> None:
    draft.attribute("kernel_shape", _window(draft, _image(draft)))
    draft.attribute("ceil_mode", 0, 0, 1)


@recipe("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", "LRN")
def _whole_image(draft: Draft) -> None:
    _image(draft)
    draft.attribute("size", 1, 3)


@recipe("DepthToSpace", "SpaceToDepth")
def _blocks(draft: Draft) -> None:
    first(draft, shape=(*draft.shape([1]), 8, 2, 4))
    draft.attribute("blocksize", 2)
    draft.attribute("mode", "DCR", "CRD")


@recipe("Resize", "Upsample")
def _resize(draft: Draft) -> None:
    x, choices = _image(draft), draft.choices
    scales = [*choices.choices([1, 1, 1, 1, 1.25, 2], k=2), *choices.choices([1, 1.5, 2], k=x.rank - 2)]
    draft.attribute("mode", "nearest", "nearest", "linear")
    if draft.signature.name == "Upsample":
        required(draft, 1, Wish.of(scales, TensorProto.FLOAT))
    elif not draft.operand(2, Wish.of(scales, TensorProto.FLOAT)):
        sizes = [int(size * scale) for size, scale in zip(x.shape, scales, strict=True)]
        required(draft, 3, Wish.of(sizes, is_sizes=True))
        draft.attribute("keep_aspect_ratio_policy", *["stretch"] * 4, "not_larger")


@recipe("BatchNormalization", "InstanceNormalization", "GroupNormalization")
def _channel_norm(draft: Draft) -> None:
    x = first(draft, [2, 3, 4]) if draft.signature.name == "BatchNormalization" else _image(draft)
    draft.attribute("num_groups", 1, x.shape[1])
    for slot, parameter in enumerate(draft.signature.parameters[1:], 1):
        if parameter.name == "input_var":
            variances = [draft.choices.uniform(0.2, 3) for _ in range(x.shape[1])]
            required(draft, slot, Wish.of(variances, x.type.dtype))
        elif parameter.is_operand:
            required(draft, slot, x.like(x.shape[1:2]))


@recipe("LayerNormalization", "RMSNormalization")
def _layer_norm(draft: Draft) -> None:
    x = first(draft, [1, 2, 2, 3, 3])
    draft.attribute("axis", -1, x.rank - 1, draft.choices.randrange(x.rank))
    shape = x.shape[axis_of(draft, x.rank) :]
    required(draft, 1, x.like(draft.choices.choice([shape, shape, shape, broadcast(draft, x.shape, False)])))
    if draft.signature.name == "LayerNormalization":
        draft.operand(2, x.like(shape))


@recipe("QuantizeLinear", "DequantizeLinear")
def _quantization(draft: Draft) -> None:
    choices, is_quantizer = draft.choices, draft.signature.name == "QuantizeLinear"
    narrow: int = choices.choice([TensorProto.INT8, TensorProto.UINT8])
    wide = choices.choice([TensorProto.FLOAT] * 5 + [TensorProto.FLOAT16])
    if is_quantizer:
        narrow = allowed_dtype(draft, 2, draft.wish.dtype or narrow) if draft.wish.dtype else narrow
    elif draft.wish.dtype == TensorProto.FLOAT16:
        wide = TensorProto.FLOAT16
    x = required(
        draft, 0, Wish(wide if is_quantizer else narrow, draft.wish.shape or draft.shape([1, 2, 2, 3]))
    )
    axis, block = axis_of(draft, x.rank), draft.attribute("block_size", 0, 0, 0, 2)
    if block:
        shape = tuple(-(-size // block) if at == axis else size for at, size in enumerate(x.shape))
    else:
        shape = choices.choice([(), (), (1,), x.shape[axis : axis + 1], x.shape[axis : axis + 1]])
    scale = required(draft, 1, Wish(wide, shape))
    draft.operand(2, Wish(narrow if is_quantizer else x.type.dtype, scale.shape))
