"""The public surface. Programs written against a release keep working, so entries are only ever added."""

import inspect
import json
from dataclasses import asdict

import onnx
import pytest

import eopt
from benchmarks import synthetic
from eopt.options import Options

SIGNATURES = {
    "optimize": "model_or_path options",
    "optimize_with_stats": "model_or_path options",
    "optimize_file": "source target external_data fit verify measure report options",
    "frontier": "model_or_path report options",
    "explain": "model_or_path tensor options",
    "inspect": "model_or_path dims inputs runtime trust_dim_names rules report on_warning",
    "run": "model_or_path dims inputs runtime trust_dim_names on_warning",
    "verify": "a b dims inputs outputs fixed_shapes tolerance seed exact slices",
    "list_rules": "rules",
    "check_rules": "files seed on_result",
}
CLASSES = """Stats Usage CostModel MemoryCost FlopsCost SizeCost
    EoptError ModelError NodeInfo OptionError RuleError OutputError CheckError BudgetError LimitError"""
OPTIONS = """cost budget dims inputs threads trust_dim_names outputs slices input_shapes opset rules skip
    enable exact runtime unroll effort max_nodes max_iterations time_limit memory_limit strict"""
DIMS = {"a": 8, "b": 16, "c": 32}


def test_the_surface_is_the_listed_one():
    assert set(eopt.__all__) == {*SIGNATURES, *CLASSES.split()}
    assert all(isinstance(getattr(eopt, name), type) for name in CLASSES.split())
    assert {
        name: " ".join(inspect.signature(getattr(eopt, name)).parameters) for name in SIGNATURES
    } == SIGNATURES
    assert Options.__optional_keys__ == set(OPTIONS.split())
    assert eopt.executor.place([(0, 2, 4), (2, 3, 4)]) == [0, 0]
    assert list(inspect.signature(eopt.extract.solve_json).parameters)[:2] == ["path", "seconds"]


@pytest.fixture
def path(tmp_path):
    synthetic.merged_dims(tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_model_a_path_and_a_file_give_one_result_and_the_argument_is_unchanged(path, tmp_path):
    model = onnx.load(path)
    optimized = eopt.optimize(model, dims=DIMS)
    assert model == onnx.load(path) != optimized
    assert eopt.optimize(str(path), dims=DIMS) == optimized
    stats = eopt.optimize_file(path, tmp_path / "out.onnx", dims=DIMS)
    assert onnx.load(tmp_path / "out.onnx") == optimized
    assert json.loads(stats.to_json())["after"] == json.loads(json.dumps(asdict(stats.after)))


def test_an_unset_dimension_warns(path):
    with pytest.warns(UserWarning, match="assume --dim c="):
        eopt.optimize(path, dims={"a": 1, "b": 1})


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dim": {}}, TypeError),
        ({"dims": {"a": 1.5}}, eopt.OptionError),
        ({"dims": ["a=1"]}, eopt.OptionError),
        ({"outputs": []}, eopt.OptionError),
        ({"cost": eopt.MemoryCost}, eopt.OptionError),
        ({"budget": 1, "dims": DIMS}, eopt.BudgetError),
        ({"rules": "none.egg"}, eopt.RuleError),
    ],
)
def test_bad_options_raise_typed_errors(path, options, error):
    with pytest.raises(error):
        eopt.optimize(path, **options)
