"""What the target believes of a whole process, against ONNX Runtime."""

import sys

import onnx
import pytest
from case_checks import model_of
from planning import assert_same_results, main_nodes
from processes import MIB, WIDTH, convolutions, feed_forward, images, private_mib, private_mib_with, rows

import eopt
from eopt import extraction

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's figures are known")
MODELS = {
    "products": (feed_forward, rows(512), {"n": 512}),
    "convolutions": (convolutions, images(8), {"n": 8}),
}


@pytest.fixture(scope="module", params=MODELS)
def case(request, tmp_path_factory):
    build, feeds, dims = MODELS[request.param]
    return build(tmp_path_factory.mktemp("process") / "model.onnx"), feeds, dims


def test_an_original_takes_what_inspect_says(case):
    source, feeds, dims = case
    found = eopt.inspect(source, dims=dims)
    assert found.private_bytes == sum(found.private_parts.values())
    assert found.private_bytes / MIB == pytest.approx(private_mib(source, feeds), rel=0.4)


@pytest.mark.parametrize("options", [{}, {"external_data": True}, {"fit": "32MiB"}], ids=str)
def test_a_result_takes_what_its_statistics_say(case, tmp_path, options):
    source, feeds, dims = case
    stats = eopt.optimize_file(source, target := tmp_path / "small.onnx", dims=dims, **options)
    # The holes that one file leaves in the heap differ from process to process.
    processes = (private_mib(target, feeds) for _ in range(4))
    assert any(abs(stats.after.private_bytes / MIB - mib) < 0.15 * mib + 8 for mib in processes)


@pytest.mark.parametrize(
    ("option", "count", "options"),
    [
        ("enable_mem_pattern = False", 2048, {"budget": "1GiB"}),
        ("session.disable_prepacking = 1", 8, {"external_data": True, "cost": "flops"}),
    ],
)
def test_a_session_option_saves_what_is_said_of_it(tmp_path, option, count, options):
    """These results are untiled, so their arenas vary like an original's."""
    source, target = feed_forward(tmp_path / "model.onnx", layers=3), tmp_path / "small.onnx"
    stats = eopt.optimize_file(source, target, dims={"n": count}, **options)
    said, measured = stats.private_bytes_with[option] / MIB, private_mib_with(option, target, rows(count))
    assert abs(said - measured) < min(0.4 * measured + 4, stats.after.private_bytes / MIB - measured)


@pytest.mark.parametrize("sure", [1, extraction.SURE_OF_ARENA])
def test_a_doubtful_saving_in_the_arena_buys_no_certain_copies_of_weights(tmp_path, monkeypatch, sure):
    monkeypatch.setattr(extraction, "SURE_OF_ARENA", sure)
    source = feed_forward(tmp_path / "model.onnx", layers=24, hidden=2048)
    stats = eopt.optimize_file(source, tmp_path / "small.onnx", dims={"n": 2560})
    assert (stats.after.copied_bytes > stats.before.copied_bytes) == (sure == 1)


SQUARE = """g (float[n,256] x) => (float[n] y) <int64[1] last = {1}> {
    t = Transpose(x)  p = MatMul(x, t)  s = Softmax(p)  q = MatMul(s, s)  y = ReduceMax<keepdims = 0>(q, last)
}"""
UNTILED = {"dims": {"n": 2048}, "skip": ["tile"]}


def test_a_wrapped_graph_spares_the_arena_its_second_block(tmp_path):
    onnx.save(model_of(SQUARE), source := tmp_path / "model.onnx")
    eopt.optimize_file(source, target := tmp_path / "small.onnx", **UNTILED)
    assert onnx.load(target).graph.node[-1].op_type == "If"
    assert private_mib(target, rows(2048)) < 0.7 * private_mib(source, rows(2048))


def test_a_wrapped_result_is_a_good_input():
    once = eopt.optimize(model := model_of(SQUARE), **UNTILED)
    twice, bare = eopt.optimize(once, **UNTILED), eopt.optimize(once, dims={"n": 2048}, budget="40MiB")
    assert [node.op.name for node in main_nodes(twice)] == [node.op.name for node in main_nodes(once)]
    assert len(bare.graph.node) == len(main_nodes(once))
    for result in (once, twice, bare):
        onnx.checker.check_model(result, full_check=True)
        for count in (1, 700):
            assert_same_results(model, result, x=(count, WIDTH))


@pytest.mark.parametrize("options", [{"runtime": "plain"}, {"budget": "1GiB"}, {"cost": "size"}], ids=str)
def test_nothing_is_wrapped_for_another_runtime_or_goal(options):
    assert "If" not in {
        node.op_type for node in eopt.optimize(model_of(SQUARE), **UNTILED, **options).graph.node
    }
