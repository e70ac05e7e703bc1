"""Exports of further published models, to show that savings carry over from the reference workloads.

`dynamo` chooses between PyTorch's two exporters, which write very different graphs for one model.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from benchmarks.pretrained import export, export_with_axes

_TEXT = {0: "batch", 1: "seq"}


def distilbert(path: Path, *, dynamo: bool) -> None:
    from transformers import AutoModel

    _text_encoder(path, AutoModel.from_pretrained("distilbert/distilbert-base-uncased"), dynamo)


def t5_encoder(path: Path, *, dynamo: bool) -> None:
    from transformers import T5EncoderModel

    # The dynamo exporter fails on the default attention.
    model = T5EncoderModel.from_pretrained("google-t5/t5-small", attn_implementation="eager")
    _text_encoder(path, model, dynamo)


def dinov2(path: Path, *, dynamo: bool) -> None:
    _image_encoder(path, "facebook/dinov2-small", dynamo)


def vit(path: Path, *, dynamo: bool) -> None:
    _image_encoder(path, "google/vit-base-patch16-224", dynamo)


def wav2vec2(path: Path, *, dynamo: bool) -> None:
    import torch
    from transformers import Wav2Vec2ForCTC

    model = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    inputs = {"input_values": torch.randn(2, 8000)}
    export(path, model, lambda m, x: m(x).logits, inputs, {0: "batch", 1: "samples"}, dynamo=dynamo)


def resnet50_any_size(path: Path, *, dynamo: bool) -> None:
    import torch
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    inputs = {"pixel_values": torch.randn(2, 3, 224, 256)}
    export(
        path, model, lambda m, x: m(x).logits, inputs, {0: "batch", 2: "height", 3: "width"}, dynamo=dynamo
    )


def distilgpt2_cached(path: Path, *, dynamo: bool) -> None:
    """A decoder that takes the keys and values of `past` tokens and returns those of `total`."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    config = model.config
    slots = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]

    def forward(model: Any, ids: Any, mask: Any, *past: Any) -> Any:
        cache = DynamicCache()
        for layer in range(config.n_layer):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    past_shape = 2, config.n_head, 5, config.n_embd // config.n_head
    inputs = {
        "input_ids": torch.randint(0, 1000, (2, 9)),
        "attention_mask": torch.ones(2, 14, dtype=torch.long),
        **{f"past.{slot}": torch.randn(past_shape) for slot in slots},
    }
    axes = [_TEXT, {0: "batch", 1: "total"}, *({0: "batch", 2: "past"} for _ in slots)]
    outputs = ["logits", *(f"present.{slot}" for slot in slots)]
    export_with_axes(path, model, forward, inputs, axes, outputs, dynamo=dynamo)


def _text_encoder(path: Path, model: Any, dynamo: bool) -> None:
    import torch

    def forward(model: Any, ids: Any, mask: Any) -> Any:
        return model(input_ids=ids, attention_mask=mask).last_hidden_state

    mask = torch.ones(2, 9, dtype=torch.long)
    mask[-1, -2:] = 0  # a tracer drops a mask that hides nothing
    inputs = {"input_ids": torch.randint(0, 1000, (2, 9)), "attention_mask": mask}
    export(path, model, forward, inputs, _TEXT, dynamo=dynamo)


def _image_encoder(path: Path, repo: str, dynamo: bool) -> None:
    import torch
    from transformers import AutoModel

    inputs = {"pixel_values": torch.randn(2, 3, 224, 224)}
    model = AutoModel.from_pretrained(repo)
    export(path, model, lambda m, x: m(x).last_hidden_state, inputs, {0: "batch"}, dynamo=dynamo)
