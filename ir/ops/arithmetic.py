"""Shapes of elementwise operators, reductions, normalizations and matrix products."""

from __future__ import annotations

from eopt.ir.graph import Shape
from eopt.ir.ops.site import Site, UnprovenError, axes_of, axis_of, broadcast, require, same, shape_of
from eopt.ir.shapes import dims
from eopt.ir.shapes.dims import Dim


@shape_of(
    """Abs Acos Acosh Asin Asinh Atan Atanh Bernoulli BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Dropout
    Elu Erf Exp EyeLike Floor Gelu GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization
    IsInf IsNaN LRN LeakyRelu Log MeanVarianceNormalization Mish Neg Not RandomNormalLike RandomUniformLike
    Reciprocal RegexFullMatch Relu ReverseSequence RotaryEmbedding Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Swish Tan Tanh TensorScatter ThresholdedRelu""",
    microsoft="""BiasAdd BiasGelu BiasSoftmax DequantizeLinear FastGelu Gelu GroupNorm QLinearLeakyRelu
    QLinearSigmoid QLinearSoftmax QuantizeLinear QuickGelu RotaryEmbedding""",
    ml="Binarizer CategoryMapper Imputer LabelEncoder Normalizer Scaler",
)
def _unchanged(site: Site) -> Shape:
    return site.shape()


@shape_of("Softmax LogSoftmax Hardmax LpNormalization")
def _along_axis(site: Site) -> Shape:
    site.axis(-1)
    return site.shape()


@shape_of("CumSum CumProd")
def _running_total(site: Site) -> Shape:
    axes_of(site.ints(1) or (), len(site.shape()))
    return site.shape()


@shape_of("Trilu")
def _triangle(site: Site) -> Shape:
    require(len(site.shape()) >= 2)
    return site.shape()


@shape_of(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max
    Mean Min Mod Mul Or PRelu Pow StringConcat Sub Sum Where Xor"""
)
def _broadcasting(site: Site) -> Shape:
    # Before opset 7 the second operand is stretched to the first, from a given axis.
    return site.shape() if site.op.get("broadcast") else broadcast(*site.shapes())


@shape_of(microsoft="QLinearAdd QLinearMul")
def _quantized_broadcasting(site: Site) -> Shape:
    return broadcast(site.shape(0), site.shape(3))


@shape_of("QuantizeLinear DequantizeLinear")
def _quantize(site: Site) -> Shape:
    shape, scale = site.shape(), site.operand(1).static_shape
    # ONNX Runtime takes a vector of one for a single scale, which cannot have blocks.
    require(not (site.op.get("block_size") and scale in ((), (1,))))
    if scale is not None and site.operand(1).elements != 1:
        if site.op.get("block_size"):
            require(len(scale) == len(shape))
        elif len(scale) == 1:
            same(shape[site.axis(1)], scale[0])
    return shape


@shape_of("DynamicQuantizeLinear")
def _dynamic_quantize(site: Site) -> list[Shape | None]:
    return [site.operand(0).shape, (), ()]


@shape_of("BatchNormalization")
def _batch_normalization(site: Site) -> list[Shape | None]:
    return [site.shape(), *[site.operand(3).shape] * 4]


@shape_of("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_normalization(site: Site) -> list[Shape | None]:
    shape, axis = site.shape(), site.axis(-1)
    for slot in (1, 2):
        if site.has(slot):
            _stretches(site.operand(slot).shape or (), shape)
    statistics = shape[:axis] + (1,) * (len(shape) - axis)
    return [shape, statistics, statistics]


@shape_of(microsoft="SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_normalization(site: Site) -> list[Shape | None]:
    return [site.shape(), None, None, site.shape()]


@shape_of(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare"""
)
def _reduce(site: Site) -> Shape:
    shape = site.shape()
    axes = site.ints(1) if site.has(1) else []
    if axes is None:
        if site.op.get("keepdims", 1):
            return site.guess_like(shape)
        raise UnprovenError
    if not axes and site.op.get("noop_with_empty_axes"):
        return shape
    return _reduced(site, axes_of(axes or range(len(shape)), len(shape)))


@shape_of("ArgMax ArgMin")
def _arg_reduce(site: Site) -> Shape:
    return _reduced(site, [site.axis()])


def _reduced(site: Site, axes: list[int]) -> Shape:
    if site.op.get("keepdims", 1):
        return tuple(1 if axis in axes else dim for axis, dim in enumerate(site.shape()))
    return tuple(dim for axis, dim in enumerate(site.shape()) if axis not in axes)


def _stretches(small: Shape, large: Shape) -> None:
    """Requires that `small` can broadcast to `large`."""
    require(len(small) <= len(large))
    for size, dim in zip(small[::-1], large[::-1], strict=False):
        if size != 1:
            same(size, dim)


def _product(site: Site, left: Shape, right: Shape) -> Shape:
    require(left and right)
    inner = right[axis_of(-min(len(right), 2), len(right))]
    same(left[-1], inner)
    site.equal.append((left[-1], inner))
    return (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *right[1:][-1:])


@shape_of("MatMul MatMulInteger", microsoft="DynamicQuantizeMatMul MatMulIntegerToFloat")
def _matmul(site: Site) -> Shape:
    return _product(site, site.shape(0), site.shape(1))


@shape_of("QLinearMatMul")
def _quantized_matmul(site: Site) -> Shape:
    return _product(site, site.shape(0), site.shape(3))


@shape_of(microsoft="FusedMatMul")
def _fused_matmul(site: Site) -> Shape:
    def arranged(shape: Shape, side: str) -> Shape:
        if site.op.get(f"transBatch{side}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        return shape[:-2] + shape[-2:][::-1] if site.op.get(f"trans{side}") else shape

    return _product(site, arranged(site.shape(0), "A"), arranged(site.shape(1), "B"))


@shape_of(microsoft="MatMulNBits MatMulBnb4")
def _packed_matmul(site: Site) -> Shape:
    return _product(site, site.shape(), (site.op.get("K"), site.op.get("N")))


@shape_of("Gemm", microsoft="FusedGemm QGemm")
def _gemm(site: Site) -> Shape:
    second, third = (3, 6) if site.op.name == "QGemm" else (1, 2)
    left, right = site.shape(0), site.shape(second)
    require(len(left) == len(right) == 2)
    left, right = left[:: -1 if site.op.get("transA") else 1], right[:: -1 if site.op.get("transB") else 1]
    shape = _product(site, left, right)
    if site.has(third):
        _stretches(site.operand(third).shape or (), shape)
    return shape


@shape_of("Einsum")
def _einsum(site: Site) -> Shape:
    operands, arrow, result = site.op.get("equation").replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Shape] = {}
    for labels, shape in zip(operands.split(","), site.shapes(), strict=True):
        spare = len(shape) - len(labels.replace(".", ""))
        require(spare == 0 or (spare > 0 and "." in labels))
        for label in labels:
            width = spare if label == "." else 1
            sizes[label], shape = broadcast(sizes.get(label, ()), shape[:width]), shape[width:]
    if not arrow:
        result = "".join(sorted(label for label in sizes if label == "." or operands.count(label) == 1))
    found: list[Dim] = [dim for label in result for dim in ({".": ()} | sizes)[label]]
    return tuple(found)


@shape_of(microsoft="BiasSplitGelu")
def _split_gelu(site: Site) -> Shape:
    return (*site.shape()[:-1], dims.floordiv(site.shape()[-1], 2))
