import numpy as np
import onnx
import pytest

from eopt.executor.inputs.feeds import check_feeds, make_feeds, read_feeds, write_arrays
from eopt.ir.errors import OptionError, OutputError
from eopt.ir.host.outputs import Outputs


def parse(text):
    return onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18, "ai.onnx.ml" : 1, "local" : 1]>' + text
    )


TWO_INPUTS = parse("""
g (float[n,2] pixels, int64[n] labels) => (float[n,2] y, int64[n] z) { y = Neg (pixels)  z = Neg (labels) }
""")
PIXELS, LABELS = np.ones((3, 2), "float32"), np.arange(3)


def store(path, arrays):
    with Outputs() as outputs:
        write_arrays(path, arrays, outputs)


def test_arrays_survive_a_file_under_any_name(tmp_path):
    names = ["file", "/enc/layer.0/out", "a", "a.npy", "../up", "größe:0"]
    arrays = {name: np.full(2, index) for index, name in enumerate(names)}
    store(tmp_path / "x.npz", arrays | {"text": np.array(["é", ""], object)})
    found = read_feeds(tmp_path / "x.npz")
    assert {name: value.tolist() for name, value in found.items()} == {
        **{name: [index, index] for index, name in enumerate(names)},
        "text": ["é", ""],
    }
    assert np.load(tmp_path / "x.npz")["/enc/layer.0/out"].tolist() == [1, 1]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    store(tmp_path / "x.npz", {"a": LABELS})
    with pytest.raises(OutputError, match="only tensors"):
        store(tmp_path / "x.npz", {"b": LABELS, "c": [LABELS]})
    assert list(read_feeds(tmp_path / "x.npz")) == ["a"]


def test_bad_files_are_refused(tmp_path):
    np.savez(tmp_path / "pickled.npz", x=np.array([{}], object))
    np.save(tmp_path / "one.npy", LABELS)
    for name, cause in ("pickled.npz", "plain arrays"), ("one.npy", "not an .npz"), ("absent", "cannot read"):
        with pytest.raises(OptionError, match=cause):
            read_feeds(tmp_path / name)


def test_feeds_are_converted_where_no_value_is_lost():
    fitted = check_feeds(TWO_INPUTS, {"pixels": np.full((3, 2), 0.1), "labels": LABELS.astype("int32")})
    np.testing.assert_array_equal(fitted["pixels"], np.full((3, 2), 0.1, "float32"), strict=True)
    np.testing.assert_array_equal(fitted["labels"], LABELS, strict=True)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"pixel": PIXELS, "labels": LABELS}, "no input 'pixel'; did you mean 'pixels'"),
        ({"pixels": PIXELS}, "no value is given for input 'labels'"),
        ({"pixels": PIXELS[0], "labels": LABELS}, r"shape \[2\], but the model takes \[n, 2\]"),
        ({"pixels": PIXELS.T, "labels": LABELS}, r"shape \[2, 3\]"),
        ({"pixels": PIXELS, "labels": LABELS / 2}, "float64 values that do not fit"),
        ({"pixels": np.full((3, 2), 1e300), "labels": LABELS}, "do not fit"),
        ({"pixels": PIXELS, "labels": LABELS.astype(str)}, "do not fit"),
    ],
)
def test_feeds_that_do_not_fit_are_explained(feeds, message):
    with pytest.raises(OptionError, match=message):
        check_feeds(TWO_INPUTS, feeds)


def test_roles_are_found_from_structure_alone():
    model = parse("""
    g (int64[n,s] a, int64[n,s] b, int64[n] c, int64[n,s] d, string[s] e, float f)
        => (float[n,s] looked_up, float[n,s] hidden, bool[n,s] inside,
            float[n,s] wave, int64[s] code, float root)
    <int8[5] packed = {1, 2, 3, 4, 5}, float one = {1}, int64 i0 = {0}, int64 i1 = {1}, int64[1] last = {1}>
    {
      table = DequantizeLinear (packed, one)
      looked_up = local.embed (table, a)
      bf = Cast <to = 1> (b)
      hidden = Sub (one, bf)
      shape = Shape (a)
      size = Gather (shape, i1)
      steps = Range (i0, size, i1)
      column = Unsqueeze (c, last)
      inside = Less (steps, column)
      df = Cast <to = 1> (d)
      angle = Mul (df, one)
      wave = Sin (angle)
      code = ai.onnx.ml.CategoryMapper <cats_strings = ["red", "green"], cats_int64s = [1, 2]> (e)
      root = Sqrt (f)
    }
    <domain: "local", opset_import: ["" : 18]>
    embed (rows, ids) => (out) { same = Identity (ids)  out = Gather (rows, same) }
    """)
    feeds = make_feeds(model, {"n": 2, "s": 40})
    assert set(feeds["a"].flat) == {0, 1, 2, 3, 4}
    assert feeds["b"].tolist() == [[1] * 40, [1] * 35 + [0] * 5]
    assert feeds["c"].tolist() == [40, 39]
    assert feeds["d"].tolist() == [list(range(40))] * 2
    assert set(feeds["e"]) == {"red", "green"}
    assert feeds["f"].shape == () and 0.5 < feeds["f"] < 2
    np.testing.assert_equal(make_feeds(model, {"n": 2, "s": 40}), feeds)
    assert make_feeds(model, {"n": 2, "s": 40}, seed=1)["a"].tolist() != feeds["a"].tolist()


@pytest.mark.parametrize("total", ['"past + 1"', "unrelated", "?"])
@pytest.mark.parametrize("dims", [{}, {"past": 20, "seq": 6}, {"past": 0}])
def test_a_decoders_mask_covers_past_and_new_tokens(total, dims):
    model = parse(f"""
    g (float[n,seq] new, float[n,{total}] keep, float[n,past] cache) => (float[?,?] y)
    {{ both = Concat <axis = 1> (cache, new)  y = Concat <axis = 0> (both, keep) }}
    """)
    shapes = {name: value.shape[1] for name, value in make_feeds(model, dims).items()}
    assert shapes["keep"] == shapes["cache"] + shapes["new"]
    assert dims.items() <= {"past": shapes["cache"], "seq": shapes["new"]}.items()


def test_axes_can_be_named_by_position():
    model = parse("g (float[n,?] x) => (float[n,?] y) { y = Neg (x) }")
    assert make_feeds(model, {"x:0": 4, "x:1": 9})["x"].shape == (4, 9)


def test_images_get_the_channels_and_the_extent_that_the_model_needs():
    model = parse("""
    g (float[n,c,h,w] x) => (float[n,1,?,?] y) <float[1,4,2,1] k = {1, 2, 3, 4, 5, 6, 7, 8}>
    { y = Conv <dilations = [20, 1]> (x, k) }
    """)
    assert make_feeds(model)["x"].shape == (1, 4, 32, 32)
    with pytest.raises(OptionError, match=r"accepts no made-up inputs.*h=4"):
        make_feeds(model, {"h": 4})
    with pytest.raises(OptionError, match="no input dimension 'hh'; did you mean 'h'"):
        make_feeds(model, {"hh": 4})
