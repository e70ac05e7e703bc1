"""Settles, before any work, that what a command writes replaces nothing that it reads."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from eopt.ir.errors import RuleError
from eopt.ir.host.outputs import Outputs, entry_of, is_same_file

if TYPE_CHECKING:  # an interrupted run writes its statistics without waiting for these
    from eopt.ir.onnx.load import Source
    from eopt.options import Options, PathLike


def outputs_for(source: Source, options: Options, *paths: PathLike | None) -> Outputs:
    """For a command that reads this model under these options, and writes these files."""
    outputs = Outputs(partial(_files_read, source, options))
    for path in paths:
        if path is not None:
            outputs.claim(Path(path))
    return outputs


def claim_model(outputs: Outputs, source: Source, target: Path, external_data: bool) -> None:
    """A model may replace itself. Its data file goes along only if nothing is left that needs it."""
    from eopt.ir.onnx.formats import require_writable_form
    from eopt.ir.onnx.load import data_files
    from eopt.ir.onnx.save import data_path

    require_writable_form(target)
    named, data = Path(source) if isinstance(source, str | os.PathLike) else None, data_path(target)
    outputs.claim(target, may_replace_input=named is not None and is_same_file(target, named))
    # In a download cache both are links, and the files behind them stay.
    goes = named and entry_of(target) in (
        Path(os.path.realpath(named)),
        data.is_symlink() and entry_of(named),
    )
    if named and goes and data.is_file() and any(is_same_file(data, own) for own in data_files(named)):
        outputs.claim(data, may_replace_input=True)
    elif external_data:
        outputs.claim(data)


def _files_read(source: Source, options: Options) -> Iterator[Path]:
    from eopt.ir.onnx.load import data_files
    from eopt.options import files_named
    from eopt.rules.language.rulebook import BUILT_IN
    from eopt.rules.language.sources import rule_files

    if isinstance(source, str | os.PathLike):
        yield from (Path(source), *data_files(Path(source)))
    for path in (BUILT_IN, *files_named(options)):
        with suppress(RuleError):
            yield from rule_files([path])
