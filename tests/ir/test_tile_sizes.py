import itertools

import numpy as np
import pytest
from case_checks import session
from onnx import TensorProto, helper

from eopt.ir.builder import Builder, declaration
from eopt.ir.graph import Graph, Model, Names, TensorType
from eopt.ir.onnx.save import to_proto
from eopt.ir.shapes import dims
from eopt.ir.tile_sizes import Sizing, TripCount

UNITS, WIDTH = dims.symbol("units", 100), dims.symbol("width", 8)


def computing(sizes, opset):
    """A model that gives these sizes for the shape of its input."""
    types = {"x": TensorType(TensorProto.BOOL, (UNITS, WIDTH))}
    builder = Builder(
        Graph(("x",), (), (), types=types, declared={"x": declaration("x", types["x"])}), Names("x"), opset
    )
    builder.ask(types)
    builder.declare(result := builder.vector(sizes))
    graph = Graph(
        ("x",), (result,), builder.nodes, builder.constants, builder.types, declared=builder.declared
    )
    shell = helper.make_model(helper.make_graph([], "g", [], []), ir_version=9, opset_imports=[])
    return session(to_proto(Model(graph, {"": opset}, [], shell)))


@pytest.mark.parametrize(
    ("opset", "halo", "in_pairs"), [(11, 0, False), (11, 2, True), (18, 0, True), (18, 3, False)]
)
def test_the_graph_computes_the_sizes_that_were_priced(opset, halo, in_pairs):
    size = Sizing(UNITS, 4 * WIDTH + 1, halo, in_pairs).size(level=1000, floor=3)
    run = computing((size, trips := TripCount.of(UNITS, size)), opset).run
    for units, width in itertools.product((*range(40), 97, 1009, 20_011), (0, 1, 8, 50, 400)):
        got = run(None, {"x": np.zeros((units, width), bool)})[0].tolist()
        assert got == [dims.evaluate(dim, {"units": units, "width": width}) for dim in (size, trips)]
        assert min(1 + in_pairs, units) <= got[0] <= max(units, 1)
        assert got[0] * (got[1] - 1) < units <= got[0] * got[1]


def test_tiles_stay_under_the_level_and_repeat_little():
    units, most = np.meshgrid(np.arange(1, 600), np.arange(1, 200))
    sizes = Sizing(UNITS, WIDTH).fitted(units, 1, most, 1)
    assert (sizes <= most).all()
    assert (sizes[units <= most] == units[units <= most]).all()
    assert (np.ceil(units / sizes) * sizes / units).max() < 1.1
