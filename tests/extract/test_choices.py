"""The same rules give opposite choices under different costs, and no choice depends on a size alone."""

import os
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from planning import LEAN

import eopt
from benchmarks.synthetic import deep_int4, deep_int4_external

TOKENS = {"tokens": 8}
UNTILED = {"runtime": "plain", "skip": ["tile"]}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    @cache
    def built(layers, width, **options):
        deep_int4(path := tmp_path_factory.mktemp("decoder") / "model.onnx", layers, width, **options)
        return path

    return built


def count(model):
    return Counter(node.op_type for node in model.graph.node)


def parsed(body, outputs="float[512, 1] y"):
    """`body` may read x, and the weights `wide`, `square` and `narrow`."""
    header = '<ir_version: 8, opset_import: ["": 18]>'
    model = onnx.parser.parse_model(f"{header} g (float[512, 4] x) => ({outputs}) {{ {body} }}")
    rng = np.random.default_rng(0)
    for name, shape in {"wide": (4, 256), "square": (256, 256), "narrow": (256, 1)}.items():
        weight = rng.standard_normal(shape, np.float32) / 16
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def assert_runs_alike(result, model):
    feeds = {"x": np.random.default_rng(0).standard_normal((512, 4), np.float32)}
    runs = [onnxruntime.InferenceSession(m.SerializeToString()).run(None, feeds) for m in (result, model)]
    for got, wanted in zip(*runs, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def test_the_least_work_shares_every_dequantization_and_the_doubled_gather(decoder):
    path = decoder(52, 64, merged=False)
    assert count(onnx.load(path))["DequantizeLinear"] == 104
    result = count(eopt.optimize(path, cost="flops", skip=["fold"], runtime="plain", dims=TOKENS))
    assert (result["DequantizeLinear"], result["Gather"]) == (52, 1)


@pytest.mark.parametrize(("width", "merged"), [(64, True), (1024, False)])
def test_sharing_flips_to_recomputing_as_memory_gains_weight(decoder, width, merged):
    def dequantizations(weight):
        cost = eopt.MemoryCost(memory_weight=weight)
        path = decoder(12, width, merged=merged)
        result = eopt.optimize(path, cost=cost, skip=["fold", "tile"], runtime="plain", dims=TOKENS)
        return count(result)["DequantizeLinear"]

    counts = [dequantizations(weight) for weight in (0, 0.01, 0.5, 10)]
    assert counts == sorted(counts)
    assert counts[:2] == [12, 12]
    assert counts[-1] >= 23


# `cheap` and `costly` are both 512 KiB, and both are read before and after `bulge`.
EARLY_AND_LATE = """
    cheap = MatMul(x, wide)
    deep = MatMul(cheap, square)
    costly = Softplus(deep)
    both = Mul(cheap, costly)
    early = MatMul(both, narrow)
    moved = Add(x, early)
    left = MatMul(moved, wide)
    right = Sin(left)
    bulge = Mul(left, right)
    middle = MatMul(bulge, narrow)
    first = Add(costly, middle)
    second = Mul(first, cheap)
    y = MatMul(second, narrow)
"""


@pytest.mark.parametrize("runtime", ["plain", "onnxruntime"])
def test_only_the_cheap_tensor_is_recomputed(runtime):
    model, cost = parsed(EARLY_AND_LATE), eopt.MemoryCost(work_weight=2, process_weight=0)
    result, stats = eopt.optimize_with_stats(model, cost=cost, runtime=runtime, skip=["tile"])
    assert [d.tensors for d in stats.decisions if d.kind == "recomputed"] == [("cheap",)]
    assert stats.before.peak_bytes - stats.after.peak_bytes == pytest.approx(512 * 1024, rel=0.02)
    assert_runs_alike(result, model)


def test_nothing_is_recomputed_that_would_not_lower_the_peak():
    # `cheap` could be dropped while the chain runs, but the last step needs as much as any before it.
    body = "cheap = MatMul(x, wide)  a = Sin(cheap)  b = Cos(a)  c = Sin(b)  y = Mul(c, cheap)"
    model, cost = parsed(body, "float[512, 256] y"), eopt.MemoryCost(work_weight=0)
    assert count(eopt.optimize(model, cost=cost, **UNTILED)) == count(model)


def test_skipping_recompute_leaves_each_node_once(decoder):
    options = {"dims": TOKENS, "runtime": "plain", "cost": eopt.MemoryCost(memory_weight=3)}
    assert count(eopt.optimize(decoder(12, 256), skip=["fold", "tile"], **options))["DequantizeLinear"] > 12
    result = eopt.optimize(decoder(12, 256), skip=["fold", "tile", "recompute"], **options)
    assert count(result)["DequantizeLinear"] == 12


@pytest.mark.parametrize(("skip", "left"), [([], 0), (["fold"], 12)])
def test_skipping_fold_stores_nothing(decoder, skip, left):
    result = eopt.optimize(decoder(12, 256), cost="flops", skip=skip, runtime="plain", dims=TOKENS)
    assert count(result)["DequantizeLinear"] == left


@pytest.mark.parametrize("runtime", ["plain", "onnxruntime"])
def test_the_peak_does_not_grow_with_depth(decoder, runtime):
    def peak(layers):
        options = {"runtime": runtime, "skip": ["fold", "tile"], "dims": {"tokens": 64}, "cost": LEAN}
        return eopt.optimize_with_stats(decoder(layers, 512), **options)[1].after.peak_bytes

    assert peak(13) == peak(52) == peak(104) < 1.5 * 4 * 512 * 512


@pytest.mark.parametrize(
    ("cost", "runtime"),
    [(eopt.MemoryCost(), "onnxruntime"), (eopt.FlopsCost(), "plain"), (eopt.SizeCost(), "onnxruntime")],
)
def test_the_result_is_no_worse_than_the_input_even_the_second_time(decoder, cost, runtime):
    model = decoder(2, 256, unpack=True)
    for _ in range(2):
        model, stats = eopt.optimize_with_stats(model, cost=cost, runtime=runtime, dims=TOKENS)
        assert cost.score(stats.after) <= cost.score(stats.before) + 1e-9


def test_weights_are_unpacked_on_each_run_if_folding_them_takes_most_of_the_process(decoder):
    cost = eopt.MemoryCost(process_weight=0)
    stats = eopt.optimize_with_stats(decoder(6, 1024, unpack=True), cost=cost, dims=TOKENS)[1]
    assert stats.after.private_bytes < stats.before.private_bytes / 8


def test_views_splits_and_random_values_survive_recomputation():
    model = parsed(
        """
        noise = RandomUniformLike(x)
        loud = MatMul(noise, wide)
        cheap = MatMul(x, wide)
        flat = Flatten<axis = 0>(cheap)
        front, back = Split<axis = 1, num_outputs = 2>(flat)
        gate = ReduceMax(front)
        scaled = Mul(loud, gate)
        bulge = Concat<axis = 1>(scaled, scaled, scaled)
        top = ReduceMax(bulge)
        late = Mul(back, top)
        total = ReduceMax(late)
        again = Mul(loud, gate)
        same = ReduceMax(again)
        ratio = Div(top, same)
        size = Div(total, top)
        y = Mul(ratio, size)
        """,
        "float[1, 1] y",
    )
    result, stats = eopt.optimize_with_stats(model, cost=eopt.MemoryCost(work_weight=0.01), **UNTILED)
    assert stats.after.peak_bytes < stats.before.peak_bytes
    assert count(result)["RandomUniformLike"] == 1
    assert_runs_alike(result, model)


def test_the_same_input_gives_the_same_bytes_under_any_hash_seed(decoder, tmp_path):
    script = """
import hashlib, sys, eopt, oracle
untiled = {"runtime": "plain", "skip": ["tile"]}
puzzles = [(oracle.model_of(oracle.random_puzzle(seed)), untiled) for seed in (8, 10, 24)]
for model, options in [(sys.argv[1], {}), *puzzles]:
    print(hashlib.sha256(eopt.optimize(model, **options).SerializeToString()).hexdigest())
"""

    def digests(seed):
        environment = os.environ | {
            "PYTHONHASHSEED": seed,
            "PYTHONPATH": str(Path(__file__).parents[1] / "support"),
        }
        command = [sys.executable, "-c", script, decoder(4, 256, unpack=True)]
        return subprocess.run(command, env=environment, capture_output=True, check=True, cwd=tmp_path).stdout

    assert digests("1") == digests("2") != b""


def test_tiles_of_external_weights_do_not_pile_up_with_depth(tmp_path):
    def peak(layers):
        deep_int4_external(tmp_path / "deep.onnx", layers, width=2048)
        return eopt.optimize_file(
            tmp_path / "deep.onnx", tmp_path / "out.onnx", dims={"tokens": 8}
        ).after.peak_bytes

    assert max(peak(3), peak(12)) < 2048 * 2048 * 4 / 3


@pytest.mark.parametrize("layers", [3, 6])
def test_the_memory_cost_does_not_store_dequantized_weights_for_speed(tmp_path, layers):
    deep_int4(tmp_path / "shallow.onnx", layers, width=1024)
    stats = eopt.optimize_with_stats(tmp_path / "shallow.onnx", dims={"tokens": 8})[1]
    assert stats.after.stored_bytes < 1.01 * stats.before.stored_bytes
    assert stats.after.peak_bytes < stats.before.peak_bytes / 2
