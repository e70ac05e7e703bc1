"""Writes the files of one command together: all replace what was there before, or none does."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import BinaryIO

from eopt.ir.errors import OutputError
from eopt.ir.host.files import InputFile


class Outputs:
    """Files are drafted beside their places, and moved there when the `with` block ends well.

    A link is replaced, not followed. No file may replace one that is `spared`, and none is written if
    one of the `sources` has changed meanwhile.
    """

    def __init__(self, spared: Callable[[], Iterable[Path]] = tuple) -> None:
        self.sources: list[InputFile] = []
        self._list_spared = spared
        self._claimed: set[Path] = set()
        self._drafts: dict[Path, Path] = {}

    def __enter__(self) -> Outputs:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if kind is None:
                for source in self.sources:
                    source.require_unchanged()
                self._commit()
        finally:
            for draft in self._drafts.values():
                draft.unlink(missing_ok=True)

    def claim(self, path: Path, *, may_replace_input: bool = False) -> None:
        """Fails now if `path` could not or must not be written later."""
        with _reported(path):
            if str(path) == "-":
                raise OutputError("cannot write to standard output: name a file instead of -")
            if path.is_dir():
                raise OutputError(f"cannot write {path}: it is a folder")
            if not path.parent.is_dir():
                raise OutputError(f"cannot write {path}: there is no folder {path.parent}")
            if (path.exists() and not path.is_file()) or entry_of(path).parent == Path("/dev"):
                raise OutputError(f"cannot write {path}: it is a pipe or a device")
            if entry_of(path) in self._claimed:
                raise OutputError(f"cannot write {path}: the same command uses that file for something else")
            if not may_replace_input and path.exists() and (read := self._spared.get(_identity(path))):
                raise OutputError(
                    f"cannot write {path}: the same command uses that file for something else, "
                    f"as it reads {read}"
                )
            (trial := _unused_name_beside(path)).touch(exist_ok=False)
            trial.unlink()
        self._claimed.add(entry_of(path))

    @contextmanager
    def file(self, path: Path) -> Iterator[BinaryIO]:
        if entry_of(path) not in self._claimed:
            self.claim(path)
        draft = self._drafts[path] = _unused_name_beside(path)
        with _reported(path), draft.open("xb") as file:
            yield file
            file.flush()
            if path.exists():  # a power cut must not lose both the old file and the new
                os.fsync(file.fileno())
                if not path.is_symlink():
                    shutil.copymode(path, draft)

    def write_text(self, path: Path, text: str) -> None:
        with self.file(path) as file:
            file.write(text.encode(errors="backslashreplace"))

    @cached_property
    def _spared(self) -> dict[tuple[int, int] | None, Path]:
        """Listing them takes a pass over the model, which a new file spares us."""
        return {_identity(path): path for path in self._list_spared()}

    def _commit(self) -> None:
        """The last rename decides: until it is done, the earlier ones can be taken back."""
        if not self._drafts:
            return
        *earlier, (last, deciding) = self._drafts.items()
        backups = {path: _unused_name_beside(path) for path, _ in earlier}
        try:
            for path, draft in earlier:
                with _reported(path):
                    if os.path.lexists(path):
                        path.replace(backups[path])
                    draft.replace(path)
            with _reported(last):
                deciding.replace(last)
        finally:
            for path, draft in earlier:
                if not deciding.exists():
                    backups[path].unlink(missing_ok=True)
                elif os.path.lexists(backups[path]):
                    backups[path].replace(path)
                elif not draft.exists():
                    path.unlink()


def entry_of(path: Path) -> Path:
    """The name in a folder that a write replaces: links are followed up to it, but not from it."""
    return Path(os.path.realpath(path.parent), path.name)


def is_same_file(first: Path, second: Path) -> bool:
    return _identity(first) is not None and _identity(first) == _identity(second)


def _identity(path: Path) -> tuple[int, int] | None:
    """Equal for all the names of one file, through links of either kind."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _unused_name_beside(path: Path) -> Path:
    return path.parent / f".eopt-{os.urandom(8).hex()}.tmp"


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error
