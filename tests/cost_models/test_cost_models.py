import onnx.parser
import pytest

import eopt
from eopt.cost_models.files import cost_model


def written(tmp_path, data):
    (tmp_path / "cost.toml").write_bytes(data)
    return tmp_path / "cost.toml"


@pytest.mark.parametrize(
    "data",
    [
        b'format_version = 1\nmodel = "memory"\nwork_weight = 2.0\n',
        b"work_weight = 2",
        "\ufeff# poids élevé\r\nwork_weight = 2.0\r\n".encode(),
    ],
)
def test_a_cost_file_sets_weights_and_leaves_the_rest(tmp_path, data):
    assert cost_model(written(tmp_path, data)) == eopt.MemoryCost(work_weight=2)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"work_wieght = 1", "did you mean work_weight"),
        (b"work_weight = -1", "greater than or equal to 0"),
        (b"work_weight = nan", "finite"),
        (b'work_weight = "1"', "number"),
        (b"work_weight = 0,5", "line 1"),
        (b'model = "speed"', "memory, flops or size"),
        (b'model = "flops"\nmemory_weight = 1', "no weight 'memory_weight'"),
        (b"format_version = 2", "reads 1"),
        ("work_weight = 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_cost_file_names_the_cause(tmp_path, data, cause):
    with pytest.raises(eopt.OptionError, match=cause):
        cost_model(written(tmp_path, data))


def graph(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')


@pytest.mark.parametrize(
    ("text", "flops"),
    [
        ("g (float[5,2,3] a, float[3,7] b) => (y) {y = MatMul(a, b)}", 2 * 5 * 2 * 3 * 7),
        ("g (float[3,2] a, float[3,7] b) => (y) {y = Gemm<transA=1>(a, b)}", 2 * 2 * 3 * 7),
        ("g (float[1,4,8,8] x, float[6,2,3,3] w) => (y) {y = Conv<group=2>(x, w)}", 2 * 6 * 36 * 18),
        ('g (float[2,3] a, float[3,7] b) => (y) {y = Einsum<equation="ij,jk->ik">(a, b)}', 2 * 2 * 3 * 7),
        ("g (float[2,3] a) => (y) {y = Relu(a)}", 6),
        ("g (float[2,3] a) => (y) {y = Transpose(a)}", 0),
    ],
)
def test_flops_are_counted_as_usual(text, flops):
    assert eopt.inspect(graph(text)).flops == flops


def test_a_pool_reads_no_more_than_its_image():
    pool = """g (float[1,2,7,7] x) => (float[?,?,?,?] y) {
        y = AveragePool<kernel_shape=[9, 9], strides=[9, 9], ceil_mode=1>(x) }"""
    assert eopt.inspect(graph(pool)).flops == 2 * 7 * 7


def test_a_cost_model_written_in_python_decides():
    class NoWeights(eopt.CostModel):
        def score(self, usage):
            return usage.stored_bytes + usage.nodes

    model = graph("""g (float[32] x) => (float[32] y) <float a = {0}, float b = {32}, float c = {1}> {
        r = Range(a, b, c)  s = Sin(r)  t = Cos(s)  y = Pow(x, t)}""")
    assert len(eopt.optimize(model, cost="flops", runtime="plain").graph.node) == 1
    assert len(eopt.optimize(model, cost=NoWeights(), runtime="plain").graph.node) == 4


@pytest.mark.parametrize("scale", [10**4, 10**9])
def test_a_slowdown_that_shows_needs_a_large_saving(scale):
    def score(memory, work):
        size = int(memory * scale)
        return eopt.MemoryCost().score(eopt.Usage(size, size, 0, 0, 0, 0, work * scale, 0, input_work=scale))

    assert score(0.95, 1.03) < score(1, 1) < score(0.75, 1.15)
    assert score(0.1, 5) < score(1, 1) < score(0.25, 5)
    assert score(1, 0.2) < score(1, 1) < score(2, 0.2)


def scored(mib, works, **weights):
    """For a plan of a model that takes 10 ms at the planned size and 0.1 ms at the smallest."""
    before, size = (1e7, 1e7, 1e5), mib << 20
    usage = eopt.Usage(size, size, 0, 0, 0, 0, works[0], 0, before[0], 48 << 20, 0, works, before)
    return eopt.MemoryCost(**weights).score(usage)


def test_a_saving_counts_against_the_whole_process():
    same, slower = (1e7, 1e7, 1e5), (6e7, 6e7, 6e5)
    assert scored(8, same) < scored(0, slower)
    assert scored(8, same, process_weight=0) > scored(0, slower, process_weight=0)


def test_the_runtimes_memory_does_not_make_bytes_cheap_to_spend_on_speed():
    assert scored(1, (1e7, 1e7, 1e5)) < scored(2, (2e6, 2e6, 2e4))


def test_the_worst_size_counts_unless_its_run_is_too_short_to_notice():
    assert scored(200, (1e7, 1e7, 1e5)) < scored(100, (1e7, 1.3e7, 1e5))
    assert scored(200, (1e7, 1e7, 1e5)) > scored(100, (1e7, 1e7, 1.5e5))


def test_a_cost_model_needs_a_score():
    with pytest.raises(eopt.OptionError, match="score"):
        cost_model(eopt.CostModel())
