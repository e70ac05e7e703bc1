"""Turns a model's tensors into constants, and checks that their data is where it is said to be."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
from google.protobuf.message import Message
from onnx import AttributeProto, TensorProto

from eopt.ir.constants import Constant, FileRange
from eopt.ir.elements import BITS, byte_size
from eopt.ir.errors import ModelError
from eopt.ir.host.files import InputFile
from eopt.ir.host.memo import note_copy
from eopt.ir.onnx.messages import parts_of
from eopt.ir.onnx.wire import IN_MODEL_FILE


class TensorReader:
    """`model_file` is None for a model in memory, and `folder` where external data may not be read."""

    def __init__(self, model_file: InputFile | None, folder: Path | None) -> None:
        self._model_file = model_file
        self._folder = folder
        self._files: dict[str, tuple[InputFile, int]] = {}

    @property
    def files(self) -> tuple[InputFile, ...]:
        """Those that the tensors read so far came from."""
        return tuple(filter(None, [self._model_file, *(file for file, _ in self._files.values())]))

    def read(self, tensor: TensorProto, name: str) -> Constant:
        dtype, shape = tensor.data_type, tuple(tensor.dims)
        if dtype not in BITS:
            raise ModelError(f"tensor {name!r} has the unknown element type {dtype}")
        if min(shape, default=0) < 0:
            raise ModelError(f"tensor {name!r} has the negative shape {list(shape)}")
        misfit = f"the data of tensor {name!r} does not fit its shape {list(shape)}"
        if dtype == TensorProto.STRING:
            if len(tensor.string_data) != math.prod(shape):
                raise ModelError(misfit)
            copy = TensorProto(data_type=dtype, dims=shape, string_data=tensor.string_data)
            note_copy(copy.ByteSize())
            return Constant(dtype, shape, copy)
        needed = byte_size(dtype, math.prod(shape))
        if is_external(tensor):
            source = self._range(tensor, name, needed)
            constant, found = Constant(dtype, shape, source), source.length
        else:
            try:
                constant = Constant.from_proto(tensor)
            except ValueError as error:
                raise ModelError(misfit) from error
            note_copy(found := sum(map(len, constant.chunks())))
        if found != needed:
            raise ModelError(f"{misfit}: it has {found:,} bytes and needs {needed:,}")
        return constant

    def read_constant_node(self, value: AttributeProto, name: str) -> Constant | None:
        """None for a value that is sparse or belongs to a function's caller."""
        match AttributeProto.UNDEFINED if value.ref_attr_name else value.type:
            case AttributeProto.TENSOR:
                return self.read(value.t, name)
            case AttributeProto.FLOAT:
                return Constant.of(np.array(value.f, np.float32))
            case AttributeProto.FLOATS:
                return Constant.of(np.array(value.floats, np.float32))
            case AttributeProto.INT:
                return Constant.of(np.array(value.i, np.int64))
            case AttributeProto.INTS:
                return Constant.of(np.array(value.ints, np.int64))
            case AttributeProto.STRING:
                return Constant.of(np.array(value.s, object))
            case AttributeProto.STRINGS:
                return Constant.of(np.array(value.strings[:], object))
        return None

    def embed(self, part: Message) -> None:
        """Brings any external data into a part of the model that is carried as a message."""
        for tensor in parts_of(part, TensorProto):
            if is_external(tensor):
                tensor.CopyFrom(self.read(tensor, tensor.name).proto(tensor.name))

    def _range(self, tensor: TensorProto, name: str, needed: int) -> FileRange:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        numbers = entries.get("offset") or "0", entries.get("length") or "0"
        if not all(number.isdecimal() for number in numbers):
            raise ModelError(f"the external data of tensor {name!r} has a bad offset or length")
        offset, length = int(numbers[0]), int(numbers[1]) or needed
        if IN_MODEL_FILE in entries and self._model_file:
            return FileRange(self._model_file, offset, length)
        location = entries.get("location", "")
        if location not in self._files:
            path = self._locate(location, name)
            self._files[location] = InputFile.of(path), path.stat().st_size
        file, size = self._files[location]
        if offset + length > size:
            raise ModelError(
                f"the external data file {location!r} is cut off: it has {size:,} bytes, "
                f"and tensor {name!r} ends at byte {offset + length:,}"
            )
        return FileRange(file, offset, length)

    def _locate(self, location: str, name: str) -> Path:
        if self._folder is None:
            raise ModelError(
                f"tensor {name!r} has external data that is not loaded: pass the model's path instead"
            )
        if not location or "\0" in location:
            raise ModelError(f"tensor {name!r} has external data but names no file")
        path = Path(os.path.realpath(self._folder / location))
        # In the Hugging Face cache, the model and its data are links into one folder of blobs.
        beside_model = self._model_file is not None and path.parent == self._model_file.path.resolve().parent
        climbs = Path(location).is_absolute() or Path(os.path.normpath(location)).parts[:1] == ("..",)
        if climbs or not (beside_model or path.is_relative_to(self._folder.resolve())):
            raise ModelError(f"the external data file {location!r} is outside the model's folder")
        if not path.is_file():
            raise ModelError(f"the external data file {location!r} is missing from {self._folder}")
        if not os.access(path, os.R_OK):
            raise ModelError(f"there is no permission to read the external data file {location!r}")
        return path


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL and not tensor.raw_data
