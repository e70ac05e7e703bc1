"""Small networks with the traits of models that are too large to run. Weights are seeded."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from onnx import TensorProto as T

from benchmarks.layers import LayerBuilder


def _unet(path: Path, *axes: str) -> None:
    """A U-Net of three levels, whose skip connections are joined by Concat. Sizes are multiples of 4."""
    b, halves = LayerBuilder(len(axes)), [2] * len(axes)
    x, channels, skips = b.input("image", [1, 1, *axes]), 1, []
    for width in (8, 16):
        skips.append(b.Relu(b.conv(b.Relu(b.conv(x, channels, width)), width, width)))
        x, channels = b.MaxPool(skips[-1], kernel_shape=halves, strides=halves), width
    x = b.Relu(b.conv(x, channels, channels))
    for width in (16, 8):
        x = b.Concat(b.deconv(x, channels, width), skips.pop(), axis=1)
        x, channels = b.Relu(b.conv(x, 2 * width, width)), width
    b.finish(path, b.Sigmoid(b.conv(x, channels, 1, kernel=1)), rank=2 + len(axes))


def unet_2d(path: Path) -> None:
    _unet(path, "height", "width")


def unet_3d(path: Path) -> None:
    _unet(path, "depth", "height", "width")


def deep_denoiser(path: Path) -> None:
    """Seventeen convolutions at one resolution, with no narrow tensor between them."""
    b = LayerBuilder()
    x = b.conv(b.input("image", [1, 1, "height", "width"]), 1, 48)
    for _ in range(15):
        x = b.conv(b.Relu(x), 48, 48)
    b.finish(path, b.conv(b.Relu(x), 48, 1), rank=4)


def vocoder(path: Path) -> None:
    """Transposed convolutions from frames to samples, each followed by dilated residual blocks."""
    b = LayerBuilder(image_axes=1)
    x = b.conv(b.input("mel", [1, 40, "frames"]), 40, 128, kernel=7)
    for ins, outs, factor in ((128, 64, 8), (64, 32, 8), (32, 16, 2)):
        x = b.deconv(b.LeakyRelu(x), ins, outs, factor)
        for dilation in (1, 3, 9):
            x = b.Add(x, b.conv(b.LeakyRelu(x), outs, outs, dilation=dilation))
    b.finish(path, b.Tanh(b.conv(x, 16, 1, kernel=7)), rank=3)


def upscale_pixel_shuffle(path: Path) -> None:
    """Residual blocks, then two Conv + DepthToSpace stages and a last convolution."""
    b = LayerBuilder()
    x = first = b.conv(b.input("image", [1, 3, "height", "width"]), 3, 16)
    for _ in range(4):
        x = b.Add(x, b.conv(b.Relu(b.conv(x, 16, 16)), 16, 16))
    x = b.Add(x, first)
    for _ in range(2):
        x = b.DepthToSpace(b.conv(x, 16, 64), blocksize=2, mode="CRD")
    b.finish(path, b.conv(x, 16, 3), rank=4)


def decoder_group_norm(path: Path) -> None:
    """An image decoder whose GroupNorm is Reshape, InstanceNormalization, Reshape, as torch writes it."""
    b = LayerBuilder()

    def norm_and_swish(x: str) -> str:
        groups = b.InstanceNormalization(b.Reshape(x, [0, 8, -1]), np.ones(8), np.zeros(8))
        y = b.Add(b.Mul(b.Reshape(groups, b.Shape(x)), 1 + b.rng.random((32, 1, 1))), b.weight(32, 1, 1))
        return b.Mul(y, b.Sigmoid(y))

    x = b.conv(b.input("latent", [1, 4, "height", "width"]), 4, 32)
    for level in range(3):
        x = b.conv(b.upsample(x), 32, 32) if level else x
        x = b.Add(x, b.conv(norm_and_swish(b.conv(norm_and_swish(x), 32, 32)), 32, 32))
    b.finish(path, b.conv(norm_and_swish(x), 32, 3), rank=4)


def speech_relative_attention(path: Path) -> None:
    """Position scores of width 2T-1, shifted by GatherElements; the weights serve two attentions."""
    b = LayerBuilder()

    def heads(x: str, width: int = 16, perm: tuple[int, ...] = (0, 2, 1, 3)) -> str:
        """Projects to four heads of this width."""
        y = b.linear(x, 64, 4 * width)
        return b.Transpose(b.Reshape(y, b.shape(b.size(y, 0), b.size(y, 1), 4, width)), perm=perm)

    x, lengths = b.input("features", ["batch", "frames", 64]), b.input("lengths", ["batch"], T.INT64)
    indices = b.Unsqueeze(b.Range(0, b.Gather(b.Shape(x), 1), 1), [0])
    padded = b.Unsqueeze(b.GreaterOrEqual(indices, b.Unsqueeze(lengths, [1])), [1, 2])
    batch, time, frames = b.size(x, 0), b.size(x, 1), b.Gather(b.Shape(x), 1)
    offsets = b.Cast(b.Range(b.Sub(1, frames), frames, 1), to=T.FLOAT)
    positions = b.Sin(b.Mul(b.Unsqueeze(b.Atan(b.Mul(offsets, 0.02)), [0]), b.weight(16, 1, fan_in=0.1)))
    for _ in range(2):
        scores = b.MatMul(heads(x), heads(x, perm=(0, 2, 3, 1)))
        wide = b.MatMul(heads(x, width=4), b.Reshape(positions, [1, 4, 4, -1]))
        rows = b.Unsqueeze(b.Tile(b.Range(b.Sub(frames, 1), -1, -1), b.Mul(batch, 4)), [1])
        flat = b.Reshape(wide, b.shape(-1, b.size(wide, 3)))
        shifted = b.GatherElements(flat, b.Add(rows, b.Range(0, frames, 1)), axis=1)
        scores = b.Mul(b.Add(scores, b.Reshape(shifted, b.shape(batch, 4, time, time))), 0.2)
        weights = b.Softmax(b.Where(padded, -1000.0, scores), axis=-1)
        for _ in range(2):
            attended = b.Transpose(b.MatMul(weights, heads(x)), perm=[0, 2, 1, 3])
            x = b.Add(x, b.linear(b.Reshape(attended, b.shape(b.size(x, 0), -1, 64)), 64, 64))
            x = b.Add(x, b.linear(b.Tanh(b.linear(x, 64, 128)), 128, 64))
    b.finish(path, x, rank=3, opset=13)


def recurrent_large_batch(path: Path) -> None:
    """Two LSTM layers over very many records at once; only a score for each comes out."""
    b = LayerBuilder()
    x = b.Transpose(b.input("x", ["batch", "steps", 8]), perm=[1, 0, 2])
    for width in (8, 64):
        weights = b.weight(1, 256, width, fan_in=width), b.weight(1, 256, 64, fan_in=64), b.weight(1, 512)
        x = b.Squeeze(b.LSTM(x, *weights, hidden_size=64), [1])
    b.finish(path, b.Sigmoid(b.linear(b.Gather(x, -1), 64, 1)), rank=2)


def graph_one_hot_segment_sum(path: Path) -> None:
    """Messages are summed per node by a OneHot of nodes × edges and a MatMul."""
    b = LayerBuilder()
    x = b.input("x", ["nodes", 16])
    senders, receivers = (b.input(name, ["edges"], T.INT64) for name in ("senders", "receivers"))
    pairs = b.Concat(b.Gather(x, senders), b.Gather(x, receivers), axis=1)
    messages = b.Relu(b.linear(pairs, 32, 16))
    belongs = b.OneHot(receivers, b.size(x, 0), [0.0, 1.0], axis=0)
    b.finish(path, b.linear(b.Concat(x, b.MatMul(belongs, messages), axis=1), 32, 16), rank=2, opset=13)


def einsum_rays_and_faces(path: Path) -> None:
    """Einsums of two and three operands over every pair, reduced to one number a ray."""
    b = LayerBuilder()
    rays = b.input("rays", ["rays", 3])
    first, second = (b.input(name, ["faces", 3]) for name in ("first", "second"))
    crossed = b.Einsum(b.weight(3, 3, 3, fan_in=9), rays, first, equation="abc,rb,fc->rfa")
    along = b.Einsum(crossed, second, equation="rfa,fa->rf")
    facing = b.Einsum(rays, second, equation="ra,fa->rf")
    b.finish(path, b.ReduceMax(b.Mul(b.Sigmoid(along), facing), axes=[1]), rank=2)


def causal_attention(path: Path) -> None:
    """The standard Attention operator, whose kernel holds every score at once."""
    b = LayerBuilder()
    q, k, v = (b.input(name, ["batch", 8, "seq", 64]) for name in "qkv")
    b.finish(path, b.Attention(q, k, v, is_causal=1), rank=4, opset=23)


def gram_matrix(path: Path) -> None:
    """A wide map of very many rows, summed over those rows by a product with itself."""
    b = LayerBuilder()
    wide = b.Tanh(b.linear(b.input("x", ["rows", 16]), 16, 256))
    b.finish(path, b.MatMul(b.Transpose(wide, perm=[1, 0]), wide), rank=2)
