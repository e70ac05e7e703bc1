"""The operator versions and attributes for which eopt's own rules and shape functions are known to hold.

A new onnx brings versions that may mean something else. They are left alone until they are entered
here, and tests/test_reviewed.py fails meanwhile. rules/README.md says how to review one.
"""

from __future__ import annotations

import math

from onnx import defs

from eopt.ir.host.memo import memoized
from eopt.ir.onnx.versions import form_at

NEWEST_REVIEWED_OPSET = 29

# The newest version of each operator that the rules and shape functions hold for.
_VERSIONS = """
    Abs-13 Acos-22 Acosh-22 Add-14 And-7 ArgMax-13 ArgMin-13 Asin-22 Asinh-22 Atan-22 Atanh-22 Attention-25
    AveragePool-22 BatchNormalization-15 Bernoulli-22 BitShift-28 BitwiseAnd-18 BitwiseNot-18 BitwiseOr-18
    BitwiseXor-18 Cast-28 CastLike-25 Ceil-13 Celu-28 Clip-13 Compress-28 Concat-13 ConcatFromSequence-11
    ConstantOfShape-25 Conv-22 ConvInteger-10 ConvTranspose-22 Cos-22 Cosh-22 CumProd-26 CumSum-14
    DepthToSpace-28 DequantizeLinear-28 Div-14 Dropout-22 DynamicQuantizeLinear-11 Einsum-28 Elu-22 Equal-19
    Erf-13 Exp-13 Expand-13 EyeLike-22 Flatten-25 Floor-13 GRU-22 Gather-13 GatherElements-13 GatherND-29
    Gelu-20 Gemm-13 GlobalAveragePool-22 GlobalLpPool-22 GlobalMaxPool-22 Greater-13 GreaterOrEqual-16
    GridSample-22 GroupNormalization-21 HardSigmoid-22 HardSwish-22 Hardmax-13 Identity-25 If-25
    InstanceNormalization-22 IsInf-20 IsNaN-20 LRN-13 LSTM-22 LayerNormalization-17 LeakyRelu-16 Less-13
    LessOrEqual-16 Log-13 LogSoftmax-13 Loop-25 LpNormalization-22 LpPool-22 MatMul-13 MatMulInteger-10
    Max-13 MaxPool-22 Mean-13 MeanVarianceNormalization-29 Min-13 Mish-22 Mod-28 Mul-14 Neg-13
    NonMaxSuppression-11 NonZero-13 Not-1 OneHot-28 Or-7 PRelu-16 Pad-25 Pow-15 QLinearConv-10
    QLinearMatMul-21 QuantizeLinear-28 RMSNormalization-23 RNN-22 RandomNormal-22 RandomNormalLike-22
    RandomUniform-22 RandomUniformLike-22 Range-27 Reciprocal-13 ReduceL1-18 ReduceL2-18 ReduceLogSum-28
    ReduceLogSumExp-28 ReduceMax-20 ReduceMean-18 ReduceMin-20 ReduceProd-18 ReduceSum-13 ReduceSumSquare-18
    RegexFullMatch-20 Relu-14 Reshape-25 Resize-19 ReverseSequence-28 RotaryEmbedding-23 Round-22 STFT-17
    Scan-25 Scatter-11 ScatterElements-29 ScatterND-29 Selu-22 SequenceAt-11 SequenceConstruct-11 Shape-25
    Shrink-9 Sigmoid-13 Sign-13 Sin-22 Sinh-22 Size-25 Slice-13 Softmax-13 Softplus-22 Softsign-22
    SpaceToDepth-28 Split-18 Sqrt-13 Squeeze-25 StringConcat-20 Sub-14 Sum-13 Swish-24 Tan-22 Tanh-13
    TensorScatter-24 ThresholdedRelu-22 Tile-13 TopK-24 Transpose-25 Trilu-14 Unique-28 Unsqueeze-25
    Upsample-10 Where-16 Xor-7
"""
VERSIONS = {name: int(version) for name, version in (entry.split("-") for entry in _VERSIONS.split())}

# The opset from which they do not hold.
DECLINED = {"Gemm": 29}  # its first operand may have any rank

# What `...` passes over in a built-in rule. Any other attribute must have its default, unless the
# rule names it.
_ATTRIBUTES = {
    "ArgMax ArgMin": "axis keepdims select_last_index",
    "Attention": "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision",
    "AveragePool": "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
    "BatchNormalization": "epsilon momentum training_mode",
    "BitShift": "direction",
    "Cast": "round_mode saturate to",
    "CastLike": "round_mode saturate",
    "Celu Elu LeakyRelu Swish ThresholdedRelu": "alpha",
    "Concat Flatten Gather GatherElements Hardmax LogSoftmax Softmax": "axis",
    "ConcatFromSequence": "axis new_axis",
    "ConstantOfShape": "value",
    "Conv ConvInteger QLinearConv": "auto_pad dilations group kernel_shape pads strides",
    "ConvTranspose": "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
    "CumSum": "exclusive reverse",
    "DepthToSpace SpaceToDepth": "blocksize mode",
    "DequantizeLinear": "axis block_size output_dtype",
    "Dropout": "seed",
    "Einsum": "equation",
    "GatherND": "batch_dims",
    "Gelu": "approximate",
    "Gemm": "alpha beta transA transB",
    "GlobalLpPool": "p",
    "GroupNormalization": "epsilon num_groups stash_type",
    "HardSigmoid": "alpha beta",
    "InstanceNormalization": "epsilon",
    "IsInf": "detect_negative detect_positive",
    "LRN": "alpha beta bias size",
    "LayerNormalization RMSNormalization": "axis epsilon stash_type",
    "LpNormalization": "axis p",
    "LpPool": "auto_pad ceil_mode dilations kernel_shape p pads strides",
    "MaxPool": "auto_pad ceil_mode dilations kernel_shape pads storage_order strides",
    "Mod": "fmod",
    "Pad Upsample": "mode",
    "QuantizeLinear": "axis block_size output_dtype precision saturate",
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax": "keepdims noop_with_empty_axes",
    "ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare": "keepdims noop_with_empty_axes",
    "Reshape": "allowzero",
    "Resize": """antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside
        extrapolation_value keep_aspect_ratio_policy mode nearest_mode""",
    "RotaryEmbedding": "interleaved num_heads rotary_embedding_dim",
    "Selu": "alpha gamma",
    "Shape": "end start",
    "Shrink": "bias lambd",
    "Split": "axis num_outputs",
    "TopK": "axis largest sorted",
    "Transpose": "perm",
    "Trilu": "upper",
}
ATTRIBUTES = {name: frozenset(keys.split()) for names, keys in _ATTRIBUTES.items() for name in names.split()}

# Reviewed, and found to break some rule if `...` passed over them.
NAMED_ONLY = {"Attention": frozenset({"left_window_size", "right_window_size"})}


@memoized
def is_reviewed(kind: str, opset: int) -> bool:
    """Also true for an operator that eopt says nothing about, for which a user's rule answers."""
    if kind not in VERSIONS:
        return True
    if opset > max(NEWEST_REVIEWED_OPSET, defs.onnx_opset_version()) or opset >= DECLINED.get(kind, math.inf):
        return False
    form = form_at("", kind, opset)
    return form is None or form.schema.since_version <= VERSIONS[kind]


def is_passed_over(kind: str, attribute: str) -> bool:
    return kind not in VERSIONS or attribute in ATTRIBUTES.get(kind, ())
