"""The files that eopt reads, and the folder for what it must put aside."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from eopt.ir.errors import EoptError, ModelError, OutputError


@dataclass(frozen=True)
class InputFile:
    """A file that is read a piece at a time, long after it was first opened.

    It is not held open, as a model may have thousands. Instead each read checks its `stamp`, which
    only a scratch file of eopt's own lacks.
    """

    path: Path
    stamp: tuple[int, ...] | None = None

    @staticmethod
    def of(path: Path) -> InputFile:
        with path.open("rb") as file:
            return InputFile(path.absolute(), _stamp(file))

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """What was read counts only if the block ends without an error."""
        try:
            file = self.path.open("rb")
        except OSError as problem:
            raise ModelError(f"cannot read {self.path} any more: {problem.strerror}") from None
        with file:
            self._require_same(file)
            try:
                yield file
            finally:  # a change also explains any error in the block
                self._require_same(file)

    def require_unchanged(self) -> None:
        with self.open():
            pass

    def _require_same(self, file: BinaryIO) -> None:
        if self.stamp not in (None, _stamp(file)):
            raise ModelError(f"{self.path} was changed while eopt was reading it; try again")


def _stamp(file: BinaryIO) -> tuple[int, ...]:
    """A copy can keep the old modification time, but not the time of the last change of status."""
    status = os.fstat(file.fileno())
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="eopt-")
    except OSError as problem:
        raise OutputError(f"cannot make a temporary folder: {problem.strerror}") from None


def read_text(path: Path, error: type[EoptError]) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as problem:
        raise error(f"cannot read {path}: {problem.strerror}") from None
    except UnicodeDecodeError:
        raise error(f"{path} is not UTF-8 text; save it as UTF-8") from None
