"""The protobuf wire format, as far as it takes to move weights without holding them."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError, Message
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from eopt.ir.constants import Constant
from eopt.ir.errors import ModelError, OutputError

MAX_NODES = 1_000_000
MAX_DEPTH = 30  # protobuf parses 100 levels of messages, and a subgraph takes three
MAX_MESSAGE_BYTES = 2**31 - 1

# Tensors up to this size stay inside their message, as a reference would save little.
INLINE_BYTES = 1024

# Marks external data that `read_model` left in the model's own file.
IN_MODEL_FILE = "eopt.in_model_file"

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_LONGEST_HEADER = 20

# The fields that lead from a model to its weights.
_TOWARD_WEIGHTS: dict[type[Message], dict[int, type[Message]]] = {
    ModelProto: {ModelProto.GRAPH_FIELD_NUMBER: GraphProto, ModelProto.FUNCTIONS_FIELD_NUMBER: FunctionProto},
    FunctionProto: {FunctionProto.NODE_FIELD_NUMBER: NodeProto},
    GraphProto: {GraphProto.NODE_FIELD_NUMBER: NodeProto, GraphProto.INITIALIZER_FIELD_NUMBER: TensorProto},
    NodeProto: {NodeProto.ATTRIBUTE_FIELD_NUMBER: AttributeProto},
    AttributeProto: {AttributeProto.T_FIELD_NUMBER: TensorProto, AttributeProto.G_FIELD_NUMBER: GraphProto},
}

# Packed floats and doubles are laid out as raw data is.
_RAW_FIELDS = (
    TensorProto.RAW_DATA_FIELD_NUMBER,
    TensorProto.FLOAT_DATA_FIELD_NUMBER,
    TensorProto.DOUBLE_DATA_FIELD_NUMBER,
)

# A message with one of these lists holds no raw data, and the list may have millions of entries.
_LISTS: dict[type[Message], tuple[int, ...]] = {
    TensorProto: (TensorProto.STRING_DATA_FIELD_NUMBER,),
    AttributeProto: (
        AttributeProto.FLOATS_FIELD_NUMBER,
        AttributeProto.INTS_FIELD_NUMBER,
        AttributeProto.STRINGS_FIELD_NUMBER,
    ),
}


class CutOffError(DecodeError):
    """A field runs past the end of its message."""


def check_limits(nodes: int, depth: int) -> None:
    if nodes > MAX_NODES:
        raise ModelError(f"the model has more than {MAX_NODES:,} nodes, which is the limit")
    if depth > MAX_DEPTH:
        raise ModelError(f"subgraphs are nested more than {MAX_DEPTH} deep, which is the limit")


def stays_inline(dtype: int, rank: int, nbytes: int) -> bool:
    """Shape inference reads lists of sizes and axes, and cannot follow a reference to one."""
    is_list = rank <= 1 and dtype in (TensorProto.INT32, TensorProto.INT64)
    return nbytes <= (8 * MAX_NODES if is_list else INLINE_BYTES)


def read_model(file: BinaryIO) -> ModelProto:
    """The model in a file, with each large tensor as external data marked `IN_MODEL_FILE`."""
    size = file.seek(0, io.SEEK_END)
    slim = _without_weights(file, ModelProto, 0, size, -1, INLINE_BYTES)
    try:
        return ModelProto.FromString(slim)
    except DecodeError:
        # The parser does not say why. Looking into small messages too finds nesting past the limit.
        _without_weights(file, ModelProto, 0, size, -1, 0)
        raise


class _Field(NamedTuple):
    number: int
    start: int
    payload: int
    end: int


def _without_weights(
    file: BinaryIO, kind: type[Message], start: int, end: int, depth: int, inline: int
) -> bytes:
    if kind is TensorProto:
        return _tensor_without_data(file, start, end, inline)
    depth += kind is GraphProto or kind is FunctionProto
    inner, parts, nodes = _TOWARD_WEIGHTS[kind], [], 0
    for field in _delimited_fields(file, kind, start, end):
        nodes += inner.get(field.number) is NodeProto
        check_limits(nodes, depth)
        if field.end - field.payload > inline and field.number in inner:
            slim = _without_weights(file, inner[field.number], field.payload, field.end, depth, inline)
            parts += [_read(file, start, field.start), _header(field.number, len(slim)), slim]
            start = field.end
    return b"".join([*parts, _read(file, start, end)])


def _tensor_without_data(file: BinaryIO, start: int, end: int, inline: int) -> bytes:
    fields = [
        field for field in _delimited_fields(file, TensorProto, start, end) if field.number in _RAW_FIELDS
    ]
    if len(fields) != 1 or (data := fields[0]).end - data.payload <= inline:
        return _read(file, start, end)
    tensor = TensorProto.FromString(_read(file, start, data.start) + _read(file, data.end, end))
    if stays_inline(tensor.data_type, len(tensor.dims), data.end - data.payload):
        return _read(file, start, end)
    del tensor.external_data[:]
    refer(tensor, IN_MODEL_FILE, "", data.payload, data.end - data.payload)
    return tensor.SerializeToString()


def refer(tensor: TensorProto, key: str, location: str, offset: int, length: int) -> None:
    """Says in the tensor that its data is elsewhere."""
    tensor.data_location = TensorProto.EXTERNAL
    for name, value in (key, location), ("offset", offset), ("length", length):
        tensor.external_data.add(key=name, value=str(value))


def _delimited_fields(file: BinaryIO, kind: type[Message], position: int, end: int) -> Iterator[_Field]:
    lists = _LISTS.get(kind, ())
    while position < end:
        start = file.seek(position)
        head = file.read(_LONGEST_HEADER)
        tag, used = _read_varint(head, 0)
        number, wire_type, length = tag >> 3, tag & 7, 0
        if number in lists:
            return
        if wire_type == _DELIMITED:
            length, used = _read_varint(head, used)
        elif wire_type == _VARINT:
            _, used = _read_varint(head, used)
        elif wire_type in _FIXED_WIDTHS:
            used += _FIXED_WIDTHS[wire_type]
        else:
            raise DecodeError
        position += used + length
        if number == 0:
            raise DecodeError
        if position > end:
            raise CutOffError
        if wire_type == _DELIMITED:
            yield _Field(number, start, start + used, position)


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while position < len(data):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise CutOffError


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _header(number: int, length: int) -> bytes:
    encoded = bytearray()
    for value in number << 3 | _DELIMITED, length:
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


class Stream:
    """Bytes to be written, of known size. The constants among them are read only when their turn comes."""

    def __init__(self, first: Message | Constant | None = None) -> None:
        self._pieces: list[bytes | Constant] = []
        self.size = 0
        if first is not None:
            self.append(first if isinstance(first, Constant) else first.SerializeToString())

    def append(self, piece: bytes | Constant) -> None:
        self._pieces.append(piece)
        self.size += piece.nbytes if isinstance(piece, Constant) else len(piece)

    def add_field(self, number: int, value: Stream | Message) -> Stream:
        if isinstance(value, Stream):
            self.append(_header(number, value.size))
            self._pieces += value._pieces
            self.size += value.size
        else:
            data = value.SerializeToString()
            self.append(_header(number, len(data)) + data)
        return self

    def write(self, file: BinaryIO) -> None:
        for piece in self._pieces:
            if isinstance(piece, bytes):
                file.write(piece)
            elif (written := sum(map(file.write, piece.chunks()))) != piece.nbytes:
                raise OutputError(f"a constant of shape {list(piece.shape)} came out as {written} bytes")
