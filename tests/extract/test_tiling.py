"""Bands, regions and their prices."""

from dataclasses import replace

import numpy as np
import pytest
from case_checks import model_of, session
from planning import assert_same_results, planning

import eopt
from eopt.extract.tiling.bands import Grower
from eopt.extract.tiling.cuts import Cut, Cutter, regrouped
from eopt.extract.tiling.tiler import Tiler

RANDOM = np.random.default_rng(0)
MLP = model_of(
    """g (float[n,8] x) => (float[n,8] y) { a = MatMul(x, up)  b = Softmax(a)  c = MatMul(b, down)
        y = Softmax<axis = 0>(c) }""",
    up=RANDOM.standard_normal((8, 1024), np.float32),
    down=RANDOM.standard_normal((1024, 8), np.float32),
)


@pytest.mark.parametrize(("axis", "members"), [(0, ["a", "b", "c"]), (1, ["a"])])
def test_a_band_ends_where_a_node_mixes_its_axis(axis, members):
    with planning(MLP, dims={"n": 512}) as (space, goal, _):
        scheduled = space.scheduled(space.start, goal)
        graph = scheduled.graph
        cutter = Cutter(graph, space.context.tile_facts(graph, graph.nodes))
        band = Grower(cutter, scheduled.liveness.position, set(), set()).grow("a", axis)
    assert [node.outputs[0] for node in band] == members


@pytest.mark.parametrize(
    ("source", "axis", "target", "cut"),
    [((6, 4, 5), 0, (24, 5), Cut(0)), ((6, 4, 5), 1, (24, 5), Cut(0, 6)), ((6, 4), 1, (4, 6), None)],
)
def test_a_cut_follows_its_elements_through_a_reshape(source, axis, target, cut):
    assert regrouped(source, Cut(axis), target) == cut


@pytest.mark.parametrize("parts", [3, 10])
def test_a_proposal_costs_about_what_its_plan_does(parts):
    with planning(MLP, dims={"n": 512}, runtime="plain") as (space, goal, written):
        start = space.start
        proposal = Tiler(space.scheduled(start, replace(goal, budget=1))).at(
            level := start.usage.peak_bytes / parts
        )
        built = space.candidate(start, *proposal.build())
        assert level / 2 < built.usage.peak_bytes <= level
        assert built.usage.peak_bytes == pytest.approx(proposal.reached, rel=0.05)
        assert built.usage.work == pytest.approx(start.usage.work + proposal.work_added, rel=0.05)
        assert_same_results(MLP, written(built), x=(301, 8))


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("Attention<is_causal = 1>(x, x, x)", (1, 16, 512, 8)),
        ("Attention(x, x, x)", (1, 1, 2048, 8)),
        ("GroupNormalization<num_groups = 2>(x, ones, ones)", (32, 8, 64, 64)),
    ],
)
def test_one_node_with_a_large_workspace_is_a_region(node, shape):
    model = model_of(
        f"g (float{list(shape)} x) => (float{list(shape)} y) {{ y = {node} }}", 23, ones=np.ones(8, "f")
    )
    whole = eopt.inspect(model).peak_bytes
    result, stats = eopt.optimize_with_stats(model, budget=int(0.8 * whole))
    assert whole >= 3 * 4 * np.prod(shape) and {decision.kind for decision in stats.decisions} == {"tiled"}
    assert_same_results(model, result, x=shape)


def test_a_loop_that_cuts_a_convolutions_weight_is_priced_for_the_slower_kernel():
    """The runtime takes five times as long over such tiles."""
    model = model_of(
        """g (float[4,256,512,1] x) => (float[4,512,1,1] y) {
            c = Conv(x, w)  t = Tanh(c)  y = GlobalMaxPool(t) }""",
        w=RANDOM.standard_normal((512, 256, 5, 1), np.float32),
    )
    result, stats = eopt.optimize_with_stats(model, budget="1MiB")
    bodies = [a.g for node in result.graph.node for a in node.attribute if a.HasField("g")]
    sliced = {node.output[0] for body in bodies for node in body.node if node.op_type == "Slice"}
    assert not [
        node for body in bodies for node in body.node if node.op_type == "Conv" and node.input[1] in sliced
    ]
    assert stats.after.peak_bytes <= 1 << 20 and stats.after.slowdown < 0.5


def test_a_product_two_loops_down_is_priced_without_a_packed_weight():
    def work(depth):
        nodes = "y0 = MatMul(x, w)"
        for i in range(depth):
            body = f"b{i} (int64 i{i}, bool g{i}) => (bool o{i}, y{i}) {{ o{i} = Identity(g{i}) {nodes} }}"
            nodes = f'y{i + 1} = Loop(one, "") <body = {body}>'
        model = model_of(
            f"g (float[64,512] x) => (y{depth}) <int64 one = {{1}}> {{ {nodes} }}", w=np.ones((512, 512), "f")
        )
        return sum(eopt.inspect(model).timeline.work)

    assert work(2) > 1.3 * work(0)


def test_a_training_step_accumulates_its_gradients_and_recomputes_inside_each_tile():
    layers = range(6)
    forward = " ".join(f"p{i} = MatMul(h{i}, w)  h{i + 1} = Relu(p{i})" for i in layers)
    backward = " ".join(
        f"s{i} = Sign(h{i + 1})  e{i} = Mul(d{i + 1}, s{i})  d{i} = MatMul(e{i}, w)" for i in layers[::-1]
    )
    model = model_of(
        f"""g (float[2,2048,64] h0, float[64,64] w) => (float[64] slope) <int64[2] axes = {{0, 1}}> {{
            {forward}  d6 = Softmax<axis = 1>(h6)  {backward}  slope = ReduceSum<keepdims = 0>(d0, axes) }}"""
    )
    result, stats = eopt.optimize_with_stats(model, budget="3600KiB", skip=["statistics"])
    assert {"tiled", "recomputed"} <= {decision.kind for decision in stats.decisions}
    feeds = {
        "h0": RANDOM.standard_normal((2, 2048, 64), np.float32),
        "w": RANDOM.standard_normal((64, 64), np.float32) / 8,
    }
    np.testing.assert_allclose(*(session(one).run(None, feeds)[0] for one in (result, model)), atol=1e-4)
