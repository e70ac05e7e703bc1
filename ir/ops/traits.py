"""Properties that several operators share. Code asks `op.kind in traits.VIEW`, and rules name a `family`."""

from __future__ import annotations


class Trait(set[str]):
    """The kinds of the operators whose records have it. Whatever has it also has the trait it is `within`."""

    def __init__(self, family: str = "", within: Trait | None = None) -> None:
        self.family, self.within = family, within
        if family:
            FAMILIES.append(self)


FAMILIES: list[Trait] = []

ELEMENTWISE = Trait("elementwise")
UNARY, BINARY = Trait("unary", ELEMENTWISE), Trait("binary", ELEMENTWISE)
EXACT_UNARY, EXACT_BINARY = Trait("exact-unary", UNARY), Trait("exact-binary", BINARY)
COMMUTATIVE = Trait("commutative", EXACT_BINARY)
APPROXIMATED = Trait("approximated-unary", UNARY)
VECTORIZED = Trait("vectorized")  # rounds a float32 element by where it lies in its tensor
PERIODIC = Trait()
ARITHMETIC = Trait()  # with one constant operand it is an affine map, or a reciprocal
SCALING = Trait(within=ARITHMETIC)  # it multiplies or divides
SATURATING = Trait()  # right to a few units in the last place of 1, however small the result
OVERWRITES_WIDENED = Trait()  # the runtime does not keep a float16 operand's float32 copy beside the result
COMPARISON = Trait()
ORDER_TEST = Trait(within=COMPARISON)

KEEPS_ELEMENTS = Trait()  # its result holds elements of its first operand, perhaps as another type
CONVERSION = Trait(within=KEEPS_ELEMENTS)
VIEW = Trait(within=KEEPS_ELEMENTS)  # its result shares its operand's buffer
RESHAPING = Trait("reshaping", VIEW)
COPY = Trait()  # it moves or fills in elements, and computes none
PICK = Trait(within=COPY)  # it reads no more than it writes
COPIES_ROWS = Trait()  # it moves whole runs of elements at once
LOOKUP = Trait()  # its second operand indexes its first along one axis
READS_SHAPE = Trait()  # it reads no element of its operand
SELECTION = Trait()  # the data decide the size of its result, which is never much larger than its operand

REDUCTION = Trait("reduction")
SUMMING = Trait("summing")  # its rounding depends on the order of the elements
RANKING = Trait()  # it looks for the largest or least elements, among which NaN has no place

LAYER = Trait()  # the runtime's kernel may hang or give garbage on an empty image or weight
PACKS_WEIGHT = Trait()  # a stored weight gets another kernel than a computed one, which rounds differently
MATRIX_PRODUCT = Trait(within=PACKS_WEIGHT)  # of floats
NEEDS_PACKING = Trait()  # with a weight that is not packed at load, it is many times slower and another sum
HIDES_TRAFFIC = Trait()  # with a stored weight, it is no faster on operands that are in the cache
ROW_KERNEL = Trait()  # a product of a single row takes another kernel, which rounds differently
CONVOLUTION = Trait("convolution", LAYER)
SLIDING = Trait("sliding", LAYER)
PER_SAMPLE = Trait("per-sample")
QUANTIZES_INSIDE = Trait()  # so a change in the last bit of its operand can become a large one

# The standard lacks it, but it is deterministic, and rules name it as ONNX Runtime's schema does.
CONTRIBUTED = Trait()

RANDOM = Trait()
CONTROL_FLOW = Trait()
ON_CONTAINERS = Trait()  # it takes or gives a sequence or an optional
