import math

import numpy as np
import onnx
import pytest
from case_checks import CASES, notes

from eopt.executor.inputs.samples import Sampler
from eopt.executor.verify import divergence
from eopt.executor.verify.compare import verify
from eopt.ir.closeness import gap
from eopt.ir.errors import ModelError, OptionError
from eopt.ir.onnx.load import load


def parse(text):
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18, "local" : 1]>' + text)


def unary(body, constants=""):
    return parse(f"g (float[n] x) => (float[?] y) <{constants}> {{ {body} }}")


GELU = "a = Neg (x)  b = Erf (a)  c = Mul (b, x)  y = Add (c, a)"


def test_equal_models_pass_at_several_sizes():
    verdict = verify(unary(GELU), unary(GELU.replace("(b, x)", "(x, b)")), dims={"n": 40})
    assert verdict.ok and not verdict.warnings and verdict.largest_error == 0
    assert [sizes["n"] for sizes in verdict.sizes] == [1, 2, 3, 389, 40]
    assert "agree on 5 sets of inputs" in str(verdict)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_each_trap_equals_itself(case):
    text = case.read_text(encoding="utf-8")
    model = onnx.parser.parse_model(text)
    assert verify(model, model, inputs=next(iter(notes(text, "feeds")), None)).ok


@pytest.mark.parametrize("probe_elements", [1, 1000])
def test_the_first_diverging_tensor_is_named(monkeypatch, probe_elements):
    monkeypatch.setattr(divergence, "PROBE_ELEMENTS", probe_elements)
    verdict = verify(unary(GELU), unary(GELU.replace("Erf", "Tanh")))
    assert not verdict.ok and verdict.first_divergence == "b"
    assert "The first tensor that diverges is 'b'." in str(verdict)


@pytest.mark.parametrize("external", [False, True])
def test_files_are_compared_with_their_weights(tmp_path, external):
    for op in "Erf", "Tanh":
        model = parse(
            f"g (float[n,32] x) => (float[n,32] y) {{ a = MatMul (x, w)  b = {op} (a)  y = Neg (b) }}"
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(32, dtype="float32"), "w"))
        onnx.save(model, tmp_path / f"{op}.onnx", save_as_external_data=external, location=f"{op}.data")
    assert verify(tmp_path / "Erf.onnx", tmp_path / "Tanh.onnx").first_divergence == "b"


def test_a_mistake_beyond_the_first_tile_is_found():
    body = "head = Slice (x, start, end)  y = Neg (head)"
    verdict = verify(unary("y = Neg (x)"), unary(body, "int64[1] start = {0}, int64[1] end = {256}"))
    assert verdict.differences == ("output 'y' has shape [256] instead of [389] at n=389, optimizations off",)


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        ("(float[n] z) => (float[n] y) { y = Neg (z) }", "input 'x' is missing"),
        ("(float[n] x) => (float[n] y, float[n] z) { y = Neg (x)  z = Neg (x) }", "output 'z' is new"),
        ("(float[n] x) => (double[n] y) { y = Cast <to = 11> (x) }", "output 'y' has type tensor(double)"),
        ("(float[4] x) => (float[4] y) { y = Neg (x) }", "input 'x' has shape [4] instead of ['n']"),
        ("(float[n] x) => (float[n] y) { y = local.Absent (x) }", "only the original loads"),
        ("(float[n] x) => (float[?] y) <int64[1] s = {2}> { y = Reshape (x, s) }", "only the original runs"),
    ],
)
def test_other_interfaces_and_broken_models_differ(other, difference):
    assert verify(unary("y = Neg (x)"), parse("g " + other)).differences[0].startswith(difference)


def test_fixed_shapes_and_cut_outputs_are_allowed_on_request():
    fixed = parse("g (float[4] x) => (float[4] b) { a = Neg (x)  b = Erf (a) }")
    verdict = verify(unary(GELU), fixed, outputs=["b"], fixed_shapes=True)
    assert verdict.ok and {sizes["n"] for sizes in verdict.sizes} == {4}
    assert not verify(unary(GELU), unary("y = Erf (x)"), outputs=["y"]).ok
    with pytest.raises(OptionError, match="no tensor 'bb'; did you mean 'b'"):
        verify(unary(GELU), fixed, outputs=["bb"])


def test_an_original_that_never_runs_is_an_error():
    picky = unary("y = Reshape (x, s)", "int64[1] s = {1000}")
    with pytest.raises(OptionError, match="accepts no made-up inputs"):
        verify(picky, picky)
    with pytest.raises(OptionError, match="fails on the given inputs"):
        verify(picky, picky, inputs={"x": np.ones(3)})
    with pytest.raises(ModelError, match="cannot load"):
        verify(unary("y = local.Absent (x)"), picky)
    assert verify(picky, picky, dims={"n": 1000}).sizes == ({"n": 1000},)
    assert verify(picky, picky, inputs={"x": np.ones(1000)}).sizes == ({"n": 1000},)


def test_trusting_a_shared_axis_name_gives_a_warning():
    head = "g (float[n] x, float[n] v) => (float[?] y)"
    original = parse(head + "{ s = Shape (v)  y = Expand (x, s) }")
    verdict = verify(original, parse(head + "{ y = Identity (x) }"))
    assert verdict.ok and "axes named 'n' are unequal" in verdict.warnings[0]
    assert not verify(original, original).warnings


@pytest.mark.parametrize(
    "noise",
    [
        "y = RandomNormalLike <seed = SEED> (x) }",
        "y = local.noise (x) }"
        '<domain: "local", opset_import: ["" : 18]>'
        "noise (p) => (q) { q = RandomNormalLike <seed = SEED> (p) }",
        "yes = Constant <value = bool {1}> ()"
        "y = If (yes) <then_branch = t () => (float[n] p) { p = RandomNormalLike <seed = SEED> (x) },"
        "              else_branch = e () => (float[n] q) { q = Neg (x) }> }",
    ],
)
def test_random_outputs_are_not_compared_but_the_others_are(noise):
    def model(seed, op="Neg"):
        return parse(
            f"g (float[n] x) => (float[n] y, float[n] z) {{ z = {op} (x) " + noise.replace("SEED", seed)
        )

    verdict = verify(model("1.0"), model("2.0"))
    assert verdict.ok and verdict.not_compared == ("y",) and "Not compared" in str(verdict)
    assert verify(model("1.0"), model("1.0")).not_compared == ()
    assert verify(model("1.0"), model("2.0", "Exp")).first_divergence == "z"


def test_the_shape_of_a_random_output_counts_unless_it_is_random_too():
    noise = "r = RandomNormalLike <seed = 1.0> (x) "
    assert not verify(unary(noise + "y = Neg (r)"), unary(noise + "y = Concat <axis = 0> (r, r)")).ok
    kept = noise + "keep = Less (r, x)  y = Compress (x, keep)"
    verdict = verify(unary(kept), unary(kept.replace("1.0", "2.0")))
    assert verdict.ok and verdict.not_compared == ("y",)


def test_noise_with_a_scale_is_switched_off_so_that_values_count():
    text = """g (float[n] x, float[2] scales) => (float[n] y) <int64 i = {1}>
    { r = RandomNormalLike (x)  s = Gather (scales, i)
      noise = Mul (r, s)  e = Erf (x)  y = Add (e, noise) }"""
    assert verify(parse(text), parse(text.replace("Erf", "Tanh"))).first_divergence == "e"


def test_rounding_that_the_runtimes_fusions_cause_is_noise():
    def model(product):
        built = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        g (float[n,64] x) => (float[n,64] y)
        {{ w = DequantizeLinear <axis = 0, block_size = 32> (q, scale)  y = {product} (x, w) }}""")
        packed = np.random.default_rng(0).bytes(64 * 32)
        built.graph.initializer.add(name="q", data_type=onnx.TensorProto.INT4, dims=[64, 64], raw_data=packed)
        built.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((2, 64), "float32"), "scale"))
        return built

    fused, unfused = model("MatMul"), model('Einsum <equation = "ij,jk->ik">')
    verdict = verify(fused, unfused)
    assert verdict.ok
    # Whether the fused kernel rounds differently depends on the processor.
    assert verdict.kind == ("within noise" if verdict.largest_error > 1e-4 else "equal")
    assert all("optimizations are turned off" in line for line in verdict.noise)
    assert verify(fused, unfused, tolerance=1e-4).ok == (not verdict.noise)


def test_sequences_are_compared_item_by_item():
    text = "g (seq(float[n]) x) => (seq(float[n]) y) <int64 i = {0}> { y = SequenceErase (x, i) }"
    assert verify(parse(text), parse(text)).ok
    assert not verify(parse(text), parse(text.replace("{0}", "{1}"))).ok


@pytest.mark.parametrize(
    ("wanted", "got", "equal"),
    [
        (np.float32([1000, 0]), np.float32([1000, 0.05]), True),
        (np.float32([1e-6, 0]), np.float32([1e-6, 1e-8]), False),
        (np.float16([1]), np.float16([1.002]), True),
        (np.float64([1]), np.float64([1.000001]), False),
        (np.float32([np.nan, np.inf, 1]), np.float32([np.nan, np.inf, 1]), True),
        (np.float32([np.nan, 1]), np.float32([1, np.nan]), False),
        (np.float32([np.inf]), np.float32([-np.inf]), False),
        (np.float32([-3.4e38, 1]), np.float32([-3.4e38, 2]), False),
        (np.float32([]), np.float32([]), True),
        (np.int64([2**60]), np.int64([2**60 + 1]), False),
        (np.array(["a"], object), np.array(["b"], object), False),
        ([{"a": 0.5}], [{"a": 0.500001}], True),
        ([{"a": 0.5}], [{"a": 0.6}], False),
        ([{"a": 0.5}], [{"b": 0.5}], False),
        ([np.ones(1)], [], False),
        (None, np.ones(1), False),
    ],
)
def test_closeness_depends_on_type_and_magnitude(wanted, got, equal):
    assert (not gap(wanted, got).problem) == equal


@pytest.mark.parametrize(("via", "ok"), [(onnx.TensorProto.FLOAT16, True), (onnx.TensorProto.DOUBLE, False)])
def test_a_float_output_that_came_through_float16_gets_its_tolerance(via, ok):
    body = f"narrow = Cast<to={via}>(x)  wide = Cast<to=1>(narrow)  y = Mul(wide, k)"
    assert verify(unary(body, "float k = {1}"), unary(body, "float k = {1.001}")).ok == ok


def test_a_batch_is_never_made_as_large_as_a_length():
    """Odd sides fail here, so every relation between the axes gets its turn."""
    model = parse("""g (float[n,1,h,w] x) => (float[?,?,?,?] y) { y = SpaceToDepth<blocksize=2>(x) }""")
    choices = [sizes for kind in Sampler(load(model)).axes.survey() for sizes in kind]
    assert max(math.prod(sizes.values()) for sizes in choices) < 389**3
    assert {"n": 2, "h": 256, "w": 256} in choices
