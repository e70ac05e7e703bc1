"""Models in the forms that people deploy: fused, quantized, with caches, or published inside a package.

They need the `bench` extra.
"""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import Any

import onnx

from benchmarks.exporters import installed, run_python
from benchmarks.feeds import Feeds

_OPTIMUM = (
    "optimum==2.3.0",
    "optimum-onnx==0.1.0",
    "transformers==4.57.6",
    "tokenizers==0.22.2",
    "huggingface_hub==0.36.2",
    "requests",
    "urllib3",
    "certifi",
    "charset_normalizer",
)
_OPTIMUM_EXPORT = """import functools, sys, torch
torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
from optimum.exporters.onnx import main_export
main_export(sys.argv[1], sys.argv[3], task=sys.argv[2], do_validation=False)"""
GENAI = "onnxruntime-genai==0.18.0", "onnxruntime-genai-core==0.18.0"
# Fetched by name: where a mirror cannot list a repository, `snapshot_download` returns just the files
# that are already cached, and the builder then finds no tokenizer.
_CHECKPOINT_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
)


def from_package(path: Path, package: str, file: str) -> None:
    shutil.copyfile(installed(package) / file, path)


def optimum(path: Path, repo: str, task: str, file: str = "model.onnx") -> None:
    with tempfile.TemporaryDirectory() as folder:
        run_python(_OPTIMUM, "-c", _OPTIMUM_EXPORT, repo, task, folder)
        shutil.copyfile(Path(folder, file), path)


def genai(path: Path, repo: str) -> None:
    """INT4, with GroupQueryAttention. What the client needs beside the model goes to `NAME.client`."""
    from huggingface_hub import hf_hub_download

    client = path.with_suffix(".client")
    with tempfile.TemporaryDirectory() as checkpoint, tempfile.TemporaryDirectory() as cache:
        for name in _CHECKPOINT_FILES:
            Path(checkpoint, name).symlink_to(hf_hub_download(repo, name))
        options = "-i", checkpoint, "-o", client, "-p", "int4", "-e", "cpu", "-c", cache
        run_python(GENAI, "-m", "onnxruntime_genai.models.builder", *options)
    model = onnx.load(client / "model.onnx")
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    for file in client.glob("model.onnx*"):
        file.unlink()


def fused(path: Path, source: Path, heads: int, width: int) -> None:
    from onnxruntime.transformers import optimizer

    optimizer.optimize_model(str(source), "bert", heads, width, opt_level=0).save_model_to_file(str(path))


def float16(path: Path, source: Path) -> None:
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(str(path))


def int4(path: Path, source: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def dynamic_int8(path: Path, source: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, path)


def static_int8(
    path: Path, source: Path, sample: Feeds, operators: list[str] | None = None, activations: str = "QInt8"
) -> None:
    """Calibrated on one sample. Without `operators`, all that the quantizer supports are quantized."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    samples = iter([sample])

    class OneSample(CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Feeds | None:
            return next(samples, None)

    quantize_static(
        source, path, OneSample(), op_types_to_quantize=operators, activation_type=QuantType[activations]
    )


def training_step(path: Path, layers: int = 4, batch: int = 8, seq: int = 512, width: int = 256) -> None:
    """The loss and every gradient of a transformer encoder. The weights are inputs."""
    import torch
    from torch._decomp import core_aten_decompositions
    from torch.fx.experimental.proxy_tensor import make_fx

    def normed(t: Any) -> Any:
        return t * torch.rsqrt((t * t).mean(-1, keepdim=True) + 1e-5)

    def heads(t: Any) -> Any:
        return t.view(batch, seq, -1, 64).transpose(1, 2)

    def step(x: Any, *weights: Any) -> Any:
        for layer in range(layers):
            q, k, v, out, up, down = (w * 0.04 for w in weights[6 * layer : 6 * layer + 6])
            y = normed(x)
            scores = heads(y @ q) @ heads(y @ k).transpose(2, 3) * 0.125
            x = x + (scores.softmax(-1) @ heads(y @ v)).transpose(1, 2).reshape(batch, seq, width) @ out
            x = x + torch.tanh(normed(x) @ up) @ down
        loss = (x * x).mean()
        return loss.detach(), *torch.autograd.grad(loss, weights)

    shapes = ([(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]) * layers
    x, weights = torch.randn(batch, seq, width), [torch.randn(shape) for shape in shapes]
    trace = make_fx(step, core_aten_decompositions(), tracing_mode="fake")
    torch.onnx.export(
        trace(x, *(w.clone().requires_grad_() for w in weights)),
        (x, *weights),
        str(path),
        dynamo=True,
        external_data=False,
        verbose=False,
        input_names=["x", *(f"w{i}" for i in range(len(weights)))],
    )
