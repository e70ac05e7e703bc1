"""ONNX Runtime's own operators, and optional results, in rules and in tiles."""

import numpy as np
import pytest
from case_checks import model_of, session
from decoders import drawn, packed
from planning import assert_same_results, main_nodes

import eopt
from eopt.ir.onnx.schemas import runtime_schemas
from eopt.ir.ops import traits
from eopt.ir.ops.records import RECORDS
from eopt.rules.language.rulebook import BUILT_IN

SKIP = "com.microsoft.SkipLayerNormalization"
ENCODER = model_of(
    f"""g (int32[b,s] ids, int32[b,s] mask) => (float[b,s,32] y) {{
        x, lengths = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", gamma, beta, mask)
        a = com.microsoft.Attention<num_heads = 2>(x, qkv, bias, lengths)
        normed, "", "", sum = {SKIP}(a, x, gamma, beta)
        wide = com.microsoft.FusedMatMul<alpha = 0.5>(normed, up)
        bent = com.microsoft.BiasGelu(wide, shift)
        narrow = com.microsoft.MatMulNBits<K = 256, N = 32, block_size = 32>(bent, down, scales)
        y = com.microsoft.SkipSimplifiedLayerNormalization(narrow, sum, gamma)
    }}""",
    **dict(zip(("down", "scales"), packed(256, 32), strict=True)),
    words=drawn(50, 32),
    places=drawn(512, 32),
    gamma=1 + drawn(32),
    beta=drawn(32),
    qkv=drawn(32, 96),
    bias=drawn(96),
    up=drawn(32, 256),
    shift=drawn(256),
)
SIZES = {"b": 32, "s": 256}


@pytest.fixture
def egg(tmp_path):
    def write(text, name="own.egg"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def assert_tiled(stats, result):
    assert stats.after.peak_bytes < stats.before.peak_bytes / 3
    random = np.random.default_rng(0)
    for batch, length in ((1, 3), (23, 256)):
        mask = np.arange(length) < random.integers(1, length + 1, (batch, 1))
        feeds = {"ids": random.integers(0, 50, (batch, length), np.int32), "mask": mask.astype(np.int32)}
        wanted, got = (session(one, defaults=True).run(None, feeds)[0] for one in (ENCODER, result))
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_the_records_agree_with_the_runtimes_schemas():
    facts = "".join(path.read_text(encoding="utf-8") for path in BUILT_IN.glob("tile.*.egg"))
    assert len(traits.CONTRIBUTED) > 25
    assert not [kind for kind in traits.CONTRIBUTED if kind not in facts or kind not in runtime_schemas()]
    known = {name for kind in traits.CONTRIBUTED for name in runtime_schemas()[kind].attributes}
    assert not {name for kind in traits.CONTRIBUTED for name in RECORDS[kind].attributes.split()} - known


def test_a_fused_encoder_tiles_as_one_region():
    result, stats = eopt.optimize_with_stats(ENCODER, dims=SIZES)
    assert_tiled(stats, result)
    assert {"a", "sum", "bent"} <= {name for d in stats.decisions[:1] for name in d.tensors}


def test_skipping_tile_turns_these_tiles_off_too():
    _, stats = eopt.optimize_with_stats(ENCODER, dims=SIZES, skip=["tile"])
    assert "tiled" not in {decision.kind for decision in stats.decisions}


@pytest.mark.filterwarnings("ignore:rules leave")
def test_a_file_may_declare_them_itself_and_take_the_names_of_their_rules(egg):
    rules = egg(
        f"""(operator com.microsoft.BiasGelu (a b) :like a) (operator {SKIP} (x) (eps float 0.1))
        (operator com.microsoft.Attention (x w b m) (num_heads int))
        (relation SimplifiedLayerNormalization (Tensor))
        (rule ((= e (com.microsoft.BiasGelu a b))) ((aligned e a 0) (aligned e b 0))
              :name "tile-gelu-family")"""
    )
    result, stats = eopt.optimize_with_stats(ENCODER, dims=SIZES, rules=[rules])
    assert_tiled(stats, result)
    assert stats.egraph.rules["tile-gelu-family"].matches


def test_unread_optional_results_are_dropped():
    model = model_of(
        f"""g (float[4,3,8] x) => (float[4,3,8] y, float[4,3,1] spread, float[1,3,2] last) {{
            n, mean, spread = LayerNormalization(x, gamma)
            y, "", "", sum = {SKIP}(n, x, gamma)
            all, last, cell = LSTM<hidden_size = 2>(x, w, r) }}""",
        gamma=drawn(8),
        w=drawn(1, 8, 8),
        r=drawn(1, 8, 2),
    )
    result = eopt.optimize(model)
    assert {node.outputs for node in main_nodes(result)} == {("n", "", "spread"), ("y",), ("", "last")}
    assert_same_results(model, result, x=(4, 3, 8))


def test_results_without_a_fact_keep_a_node_whole():
    """The indices of a pool count through the whole batch."""
    model = model_of(
        """g (float[n,1,32,32] x) => (int64[n,16,1,1] at) {
            wide = Conv(x, w)  y, at = MaxPool<kernel_shape = [32, 32]>(wide) }""",
        w=drawn(16, 1, 1, 1),
    )
    assert_same_results(model, eopt.optimize(model, dims={"n": 2048}), x=(700, 1, 32, 32))


SUMMED = "g (float[2,3,8] x, float[2,3,8] s) => (float[2,3,8] y, float[2,3,8] sum) {{ {} }}"


def test_a_rule_matches_a_later_result(egg):
    rule = f'(rewrite (Out ({SKIP} x s _ _ none ...) 3) (%s x s) :name "own")'
    assert not eopt.check_rules([egg(rule % "Sub")]).ok
    rules = egg(rule % "Add")
    assert eopt.check_rules([rules]).ok
    model = model_of(SUMMED.format(f'n, "", "", sum = {SKIP}(x, s, gamma)  y = Neg(x)'), gamma=drawn(8))
    result = eopt.optimize(model, rules=[rules])
    assert sorted(node.op.name for node in main_nodes(result)) == ["Add", "Neg"]
    assert_same_results(model, result, x=(2, 3, 8), s=(2, 3, 8))


def test_a_rule_builds_a_node_with_several_results(egg):
    rules = egg(
        f"""(rule ((= sum (Add x s)) (= e (LayerNormalization sum gamma :epsilon eps)) (< (age x) (age s)))
              ((let both ({SKIP} x s gamma :epsilon eps)) (union e (Out both 0)) (union sum (Out both 3))))"""
    )
    model = model_of(SUMMED.format("sum = Add(x, s)  y = LayerNormalization(sum, gamma)"), gamma=drawn(8))
    result = eopt.optimize(model, rules=[rules], cost="size")
    assert [node.outputs for node in main_nodes(result)] == [("y", "", "", "sum")]
    assert_same_results(model, result, x=(2, 3, 8), s=(2, 3, 8))


@pytest.mark.parametrize(
    "fact",
    [
        "(rule ((= e (MaxPool x ...))) ((eopt/along e 0 1)))",
        "(rule ((= e (Attention q _ _ m ...)) (= BOOL (dtype m)) (= 4 (rank q))) ((eopt/hides e m q 2)))",
    ],
)
def test_the_checker_refutes_false_facts_of_the_new_kinds(egg, fact):
    egg(
        """=== fires own opset=23
        g (float[3,1,4] x, float[1,2,4,4] q, bool[4,4] m) => (int64[3,1,2] at, float[1,2,4,4] a) {
            y, at = MaxPool<kernel_shape = [3]>(x)  a = Attention(q, q, q, m) }""",
        "own.txt",
    )
    [result] = eopt.check_rules([egg(f'{fact[:-1]} :name "own")')]).results
    assert result.verdict.name == "FAILED"
