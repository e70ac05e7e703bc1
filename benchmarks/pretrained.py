"""Real models: published ONNX files, and exports of published weights.

The exports need the `bench` extra.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx


def download(path: Path, repo: str, file: str) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repo, file), path)


def export(
    path: Path,
    model: Any,
    forward: Callable[..., Any],
    inputs: dict[str, Any],
    axes: dict[int, str],
    *,
    dynamo: bool,
) -> None:
    """Exports `forward(model, *inputs)` with the same dynamic axes on every input."""
    export_with_axes(path, model, forward, inputs, [axes] * len(inputs), ["output"], dynamo=dynamo)


def export_with_axes(
    path: Path,
    model: Any,
    forward: Callable[..., Any],
    inputs: dict[str, Any],
    axes: list[dict[int, str]],
    outputs: list[str],
    *,
    dynamo: bool,
) -> None:
    """Exports `forward(model, *inputs)`, given the dynamic axes of each input."""
    import torch

    class Wrapper(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *args: Any) -> Any:
            return forward(self.model, *args)

    style = (
        {"dynamic_shapes": (tuple(axes),), "external_data": False, "verbose": False}
        if dynamo
        else {"dynamic_axes": dict(zip(inputs, axes, strict=True)), "opset_version": 17}
    )
    torch.onnx.export(
        Wrapper().eval(),
        tuple(inputs.values()),
        str(path),
        dynamo=dynamo,
        input_names=list(inputs),
        output_names=outputs,
        **style,
    )


def whisper_encoder(path: Path) -> None:
    import torch
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export(
        path,
        encoder,
        lambda m, x: m(x).last_hidden_state,
        {"input_features": torch.randn(2, 80, 3000)},
        {0: "batch"},
        dynamo=False,
    )


def resnet50(path: Path) -> None:
    import torch
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    export(
        path,
        model,
        lambda m, x: m(x).logits,
        {"pixel_values": torch.randn(2, 3, 224, 224)},
        {0: "batch"},
        dynamo=False,
    )


def language_model(path: Path, repo: str, *, int4: bool = False) -> None:
    """Logits for a whole prompt. `int4` stores MatMul weights behind DequantizeLinear."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    inputs = {
        "input_ids": torch.randint(0, 1000, (2, 9)),
        "attention_mask": torch.ones(2, 9, dtype=torch.long),
    }
    export(
        path,
        model,
        lambda m, ids, mask: m(input_ids=ids, attention_mask=mask, use_cache=False).logits,
        inputs,
        {0: "batch", 1: "seq"},
        dynamo=True,
    )
    if int4:
        from onnxruntime.quantization import QuantFormat
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(
            onnx.load(path), block_size=32, is_symmetric=True, quant_format=QuantFormat.QDQ
        )
        quantizer.process()
        onnx.save(quantizer.model.model, path)
