"""A model's inputs: read from a file and checked, or made up."""

from __future__ import annotations

import itertools
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from eopt.executor.inputs.axes import InputAxes
from eopt.executor.inputs.samples import Sample, Sampler
from eopt.executor.sessions import Feeds, RuntimeFailure, Session
from eopt.ir.arguments import GivenFeeds
from eopt.ir.constants import Array
from eopt.ir.errors import OptionError, OutputError, unknown_name
from eopt.ir.graph import Graph
from eopt.ir.host.outputs import Outputs
from eopt.ir.onnx.load import Source, load
from eopt.ir.packaging import unwrapped

_MEMBER_SUFFIX = ".npy"


def given_feeds(inputs: GivenFeeds) -> Feeds:
    return inputs if isinstance(inputs, Mapping) else read_feeds(inputs)


def read_feeds(path: str | os.PathLike[str]) -> dict[str, Array]:
    """The arrays of an .npz file by name. Pickled objects are refused, since loading one runs code."""
    feeds = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                with archive.open(member) as file:
                    feeds[member.filename.removesuffix(_MEMBER_SUFFIX)] = npy.read_array(
                        file, allow_pickle=False
                    )
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError, RuntimeError, ValueError) as error:
        raise OptionError(f"{path} is not an .npz file of plain arrays: {error}") from error
    return feeds


def write_arrays(path: Path, arrays: Mapping[str, Any], outputs: Outputs) -> None:
    """Writes an .npz file. Unlike `numpy.savez`, it takes any name."""
    with outputs.file(path) as target, zipfile.ZipFile(target, "w") as archive:
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray | np.generic):
                raise OutputError(f"cannot write {name!r} to {path}: an .npz file holds only tensors")
            # A ZipInfo of our own has a fixed date, so equal arrays give equal files.
            with archive.open(zipfile.ZipInfo(name + _MEMBER_SUFFIX), "w", force_zip64=True) as file:
                npy.write_array(
                    file, np.asarray(array, str if array.dtype == object else None), allow_pickle=False
                )


def check_feeds(model: Source, feeds: Feeds) -> dict[str, Any]:
    """`feeds` in the types that the model takes, or an OptionError that says what does not fit."""
    return fit_feeds(load(model).graph, feeds)


def fit_feeds(graph: Graph, feeds: Feeds) -> dict[str, Any]:
    """`check_feeds` for a model that is already loaded."""
    for name in feeds:
        if name not in graph.inputs:
            raise unknown_name("input", name, graph.inputs)
    if missing := [name for name in graph.inputs if name not in feeds and name not in graph.defaults]:
        raise OptionError(f"no value is given for input {', '.join(map(repr, missing))}")
    fitted = {}
    for name, value in feeds.items():
        wanted = InputAxes.of(name, graph.declared[name].type)
        if wanted is None:
            fitted[name] = value
        elif wanted.is_sequence:
            fitted[name] = [_fit(name, np.asarray(item), wanted) for item in value]
        else:
            fitted[name] = _fit(name, np.asarray(value), wanted)
    return fitted


def _candidates(model: Source, dims: Mapping[str, int], seed: int) -> Iterator[Sample]:
    sampler = Sampler(unwrapped(load(model)))
    sampler.axes.check(dims)
    return sampler.candidates(sampler.axes.at(dims), seed)


def candidate_feeds(model: Source, dims: Mapping[str, int]) -> Iterator[dict[str, Any]]:
    """What `make_feeds` would try, for a caller that runs the model elsewhere."""
    return (dict(sample.feeds) for sample in _candidates(model, dims, 0))


def make_feeds(model: Source, dims: Mapping[str, int] | None = None, seed: int = 0) -> dict[str, Any]:
    """Inputs that suit the model's structure, at the given sizes and small ones for the other axes.

    If that leaves a choice, the model is run on each candidate until it accepts one.
    """
    candidates = _candidates(model, dims or {}, seed)
    first, *others = itertools.islice(candidates, 2)
    if not others:
        return dict(first.feeds)
    session = Session(model, "plain")
    failures = []
    for sample in itertools.chain([first], others, candidates):
        try:
            session.run(sample.feeds, list(session.outputs))
        except RuntimeFailure as failure:
            failures.append(f"At {sample}: {failure}")
        else:
            return dict(sample.feeds)
    raise OptionError(f"the model accepts no made-up inputs; give other sizes or real inputs. {failures[0]}")


def _fit(name: str, array: Array, wanted: InputAxes) -> Array:
    if wanted.has_rank and (
        array.ndim != len(wanted.axes)
        or any(
            isinstance(axis, int) and axis != size
            for axis, size in zip(wanted.axes, array.shape, strict=True)
        )
    ):
        axes = ", ".join(map(str, wanted.axes))
        raise OptionError(f"input {name!r} has shape {list(array.shape)}, but the model takes [{axes}]")
    is_text = array.dtype.kind in "OSU"
    if wanted.dtype.kind == "O" and is_text:
        return np.asarray(
            np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array, object
        )
    if array.dtype == wanted.dtype:
        return array
    if wanted.dtype.kind != "O" and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(wanted.dtype)
        # Floats may be rounded, but not overflow. Other types must hold each value exactly.
        if wanted.dtype.kind == "f":
            if np.array_equal(np.isfinite(converted), np.isfinite(array)):
                return converted
        elif np.array_equal(converted, array):
            return converted
    takes = "string" if wanted.dtype.kind == "O" else wanted.dtype
    raise OptionError(f"input {name!r} holds {array.dtype} values that do not fit the model's type, {takes}")
