"""Operators that eopt only carries along, each with the reason. Equal ones merge, and constant ones fold."""

from __future__ import annotations

from typing import Any

from eopt.ir.constants import ints
from eopt.ir.graph import Node
from eopt.ir.onnx.attributes import single
from eopt.ir.ops import traits
from eopt.ir.ops.conversion import Crossing
from eopt.ir.ops.records import Operator, ml, record
from eopt.ir.ops.traits import ON_CONTAINERS, RANDOM, Trait

_RARE = "it is rare in exported models, and onnx's inference gives its shapes"
MISLEADING = "onnx's inference gives shapes that are wrong for some operands, or are not the runtime's"
_CONTAINER = "it works on sequences or optionals, whose sizes eopt does not track"


def _opaque(reason: str, names: str, *own: Trait, **data: Any) -> None:
    record(names, *own, opaque=reason, **data)(Operator)


_opaque("it becomes a weight when the model is loaded", "Constant")
_opaque(_RARE, "AffineGrid BitCast BlackmanWindow CenterCropPad Col2Im Det HannWindow MelWeightMatrix")
_opaque(_RARE, "DeformConv MaxRoiPool", traits.LAYER)
_opaque(_RARE, "HammingWindow", former_defaults={"alpha": single(25 / 46), "beta": single(21 / 46)})
_opaque(_RARE, "RoiAlign", former_defaults={"coordinate_transformation_mode": "output_half_pixel"})
_opaque(_RARE, "Multinomial", RANDOM)
_opaque(_RARE, "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
_opaque(MISLEADING, "MaxUnpool StringNormalizer StringSplit TfIdfVectorizer")
_opaque(_CONTAINER, "Optional OptionalGetElement OptionalHasElement", ON_CONTAINERS)
_opaque(_CONTAINER, "SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap", ON_CONTAINERS)
_opaque(_CONTAINER, "SplitToSequence", ON_CONTAINERS, sizing_slots=(1,))
_opaque(
    "it is too new to have been reviewed against the runtime",
    """CausalConvWithState DequantizePacked Expm1 GeGLU GroupedMatMul LinearAttention Log1p LogCumSumExp Pack
    SwiGLU Unpack ai.onnx.preview.FlexAttention""",
)
_opaque(
    "ONNX Runtime has no kernel for it",
    "ImageDecoder "
    + " ".join(f"ai.onnx.preview.training.{n}" for n in ("Adagrad", "Adam", "Gradient", "Momentum")),
)
_opaque(
    "it is a whole classical model or a map, with no large tensor inside to plan",
    ml("""ArrayFeatureExtractor CastMap DictVectorizer FeatureVectorizer LinearClassifier LinearRegressor
    OneHotEncoder SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor
    ZipMap"""),
)

# Why the other standard operators that have no tiling facts have none.
UNTILED = {
    "Shape Size": "it reads no element",
    "Range": "its result is one line, and each slice would need bounds of its own",
    "EyeLike": "each slice would have its diagonal elsewhere",
    "Bernoulli RandomNormal RandomNormalLike RandomUniform RandomUniformLike": "slices draw other numbers",
    "Compress NonMaxSuppression NonZero Unique": "the data decide the size of its result",
    "ConcatFromSequence SequenceAt SequenceConstruct": _CONTAINER,
    "TensorScatter": "it extends a cache in place, which slices would prevent",
    "DynamicQuantizeLinear": "its scale depends on every element; statistics.egg spells it out as two passes",
    "MeanVarianceNormalization": "it mixes the batch and the image, and is rare in exported models",
    "RegexFullMatch StringConcat": "the memory of strings is not in their tensor",
    "If": "its branches are planned as graphs of their own",
    "Loop Scan": "their facts follow from those of the nodes in their bodies",
}


@record("DFT", opaque=_RARE, became_operands=("", "axis"), operand_default_changed=True)
class FourierTransform(Operator):
    def convert(self, node: Node, crossing: Crossing) -> Node:
        """The default axis changed."""
        return node if any(node.inputs[2:]) else crossing.with_operand(node, 2, ints(-2))
