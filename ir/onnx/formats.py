"""A model's file: protobuf, or one of onnx's text forms, which the suffix names."""

from __future__ import annotations

import re
import warnings
from pathlib import Path

from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto, parser, serialization

from eopt.ir.constants import Constant
from eopt.ir.errors import ModelError, OutputError
from eopt.ir.host.files import InputFile, read_text
from eopt.ir.onnx import wire

_BINARY_START = b"\x08"  # the IR version comes first
_LOOKALIKES = {
    rb"\Z": "is empty",
    rb"version https://git-lfs": "is a Git LFS pointer: fetch the model with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)": "is an HTML page: download the raw file",
    rb"(?s).{8}\{\s*\"": "is a safetensors file, which has weights but no graph: export the model to ONNX",
    rb"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint: export the model to ONNX",
    rb"\x80[\x02-\x05]": "is a pickle, such as a PyTorch checkpoint: export the model to ONNX",
    rb"(?s).{4}ORTM": "is in ONNX Runtime's own format: use the ONNX model that it was made from",
}
_PARSE_ERRORS = parser.ParseError, text_format.Error, json_format.Error, DecodeError, ValueError, IndexError
# The fields that only describe a model. onnx's own syntax has no place for most of them.
_REMARKS = "doc_string", "metadata_props", "denotation"


def text_form(path: Path) -> str | None:
    """onnx's name for the text form that this suffix stands for, if it stands for one."""
    form = serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return None if form == "protobuf" else form


def is_text(path: Path) -> bool:
    """A binary model is one under any name."""
    if not text_form(path):
        return False
    with path.open("rb") as file:
        return file.read(1) != _BINARY_START


def open_model(path: Path) -> tuple[ModelProto, InputFile]:
    """The large tensors of a binary model stay in its file: see `wire.read_model`."""
    if str(path) == "-":
        raise ModelError("cannot read a model from standard input: save it to a file first")
    if path.is_dir():
        raise ModelError(f"{path} is a folder: name the .onnx file")
    if path.exists() and not path.is_file():
        raise ModelError(f"{path} is a pipe or a device: save the model to a file first")
    with (source := InputFile.of(path)).open() as file:
        head, problem = file.read(256), "is not an ONNX model"
        try:
            proto = _parsed(read_text(path, ModelError), path) if is_text(path) else wire.read_model(file)
            if proto.HasField("graph"):
                return proto, source
        except _PARSE_ERRORS as error:
            if head.startswith(_BINARY_START):
                problem = "is cut off" if isinstance(error, wire.CutOffError) else "is damaged"
            elif text_form(path):
                problem = f"cannot be read as {text_form(path)}: {parse_failure(error)}"
    problem = next((text for start, text in _LOOKALIKES.items() if re.match(start, head)), problem)
    raise ModelError(f"{path} {problem}")


def parse_failure(error: Exception) -> str:
    """What one of onnx's parsers found wrong, on one line."""
    cause = error.args[0] if error.args else ""
    words = " ".join((cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)).split())
    return words if len(words) <= 400 else f"{words[:200]} ... {words[-200:]}"


def require_writable_form(path: Path) -> None:
    if path.suffix.lower() == ".ort":
        raise OutputError(
            f"cannot write {path}: eopt writes ONNX, not ONNX Runtime's own format. Write an .onnx file, and "
            "convert that with `python -m onnxruntime.tools.convert_onnx_models_to_ort`"
        )


def as_text(model: ModelProto, path: Path) -> bytes:
    """The model in the text form of this path. onnx's printer leaves some things out, so it is read back."""
    try:
        text: bytes = serialization.registry.get(text_form(path) or "").serialize_proto(model)
        is_whole = _content(_parsed(text.decode(), path)) == _content(model)
    except _PARSE_ERRORS:
        is_whole = False
    if not is_whole:
        raise OutputError(
            f"cannot write {path}: onnx's {text_form(path)} form cannot hold all of this model, such as "
            "4-bit or sparse weights; write an .onnx or a .json file"
        )
    return text


def _parsed(text: str, path: Path) -> ModelProto:
    with warnings.catch_warnings(action="ignore"):  # that a form is experimental
        return serialization.registry.get(text_form(path) or "").deserialize_proto(text, ModelProto())


def _content(part: object) -> object:
    """Equal for two spellings of one message."""
    if isinstance(part, TensorProto) and part.data_location != TensorProto.EXTERNAL:
        return part.name, part.data_type, list(part.dims), Constant.from_proto(part).digest
    if isinstance(part, Message):
        fields = ((field.name, value) for field, value in part.ListFields() if field.name not in _REMARKS)
        return {name: _content(value) for name, value in fields if value != ""}
    if isinstance(part, str | bytes | int | float):
        return repr(part)  # NaN equals itself
    return [_content(item) for item in part]  # type: ignore[attr-defined]
