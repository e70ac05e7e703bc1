"""A step of random graphs that draws a node of any standard operator from its record."""

from functools import partial

import numpy as np
from onnx import defs
from random_graphs import Refused
from random_steps import step

from eopt.ir.elements import NATIVE
from eopt.ir.graph import Op, TensorType
from eopt.ir.ops import drafts, traits
from eopt.ir.ops.records import RECORDS

KINDS = sorted(
    kind
    for kind, known in RECORDS.items()
    if known.version and kind not in traits.RANDOM | traits.CONTROL_FLOW | traits.ON_CONTAINERS
)


class ScopeDraft(drafts.Draft):
    """An operand is an exact value of the scope if one has the wanted form, and else a new weight."""

    def __init__(self, g, schema, x):
        self.g, self.schema, self.choices, self.op = g, schema, g.rng, Op(schema.name)
        self.dtype, self.request, self.arity = x.code, drafts.Request(x.code, x.shapes[0]), len(schema.inputs)
        self.is_variadic = self.arity == 1 and schema.inputs[0].option.name == "Variadic"
        self.operands = {}

    def shape(self, ranks=drafts.USUAL_RANKS):
        return tuple(self.choices.choices([1, 2, 3, 4], k=self.choices.choice(ranks)))

    def operand(self, slot, request, chance=0.6):
        if slot >= self.arity and not self.is_variadic:
            return None
        if (
            not self.is_variadic
            and self.schema.inputs[slot].option.name == "Optional"
            and self.choices.random() >= chance
        ):
            return None
        shape, dtype = self.shape() if request.shape is None else request.shape, request.dtype or self.dtype
        # The runtime ends the process on an integer division by zero.
        if dtype not in NATIVE or (self.op.kind in ("Div", "Mod") and NATIVE[dtype].kind != "f"):
            raise Refused
        fitting = [x for x in self.g.values if (x.code, x.shapes[0], x.noise) == (dtype, shape, 0)]
        if request.value is not None:
            value = self.g.constant(request.value)
        else:
            value = self.choices.choice(fitting[-2:]) if fitting else self.g.weight(shape, NATIVE[dtype])
        self.operands[slot] = value
        items = None if request.value is None else tuple(np.ravel(request.value).tolist())
        return drafts.DrawnTensor(value.name, TensorType(dtype, shape, items))

    def members(self):
        return [partial(self.required, slot) for slot in range(self.choices.randint(1, 3))]

    def has_attribute(self, name):
        return name in self.schema.attributes

    def attribute(self, name, *proposals):
        if (
            self.has_attribute(name)
            and self.op.get(name) is None
            and (value := self.choices.choice(proposals)) is not None
        ):
            if not isinstance(value, int | float | str | tuple) or value == ():
                raise Refused
            self.op = self.op.with_attributes(**{name: value})
        return self.op.get(name)


@step(8)
def any_operator(g):
    known = RECORDS[g.rng.choice(KINDS)]
    if not defs.has(known.kind, g.opset):
        raise Refused
    schema = defs.get_schema(known.kind, g.opset)
    draft = ScopeDraft(g, schema, g.pick("f", where=lambda x: not x.noise))
    try:
        draft.fill_in(known.draw, known.valid_with)
    except drafts.Misfit:
        raise Refused from None
    operands = [draft.operands.get(slot) for slot in range(max(draft.operands, default=-1) + 1)]
    count = max(schema.min_output, draft.op.get("num_outputs", 1))
    g.ops(known.kind, count, *operands, **dict(draft.op.attributes))
    g.draft.may_be_empty = False  # many kernels divide by a size
