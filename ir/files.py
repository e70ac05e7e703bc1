"""Reads users' text, and writes files so that a failure leaves what was there before and nothing else."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from eopt.ir.errors import EoptError, OutputError


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` if the block ends well. A link is replaced, not followed."""
    with atomic_writes([Path(path)]) as (file,):
        yield file


@contextmanager
def atomic_writes(paths: Sequence[Path]) -> Iterator[list[BinaryIO]]:
    """Like `atomic_write`, for files that belong together: all are replaced, or none."""
    drafts = [_unused_name_beside(path) for path in paths]
    try:
        for path in paths:
            if (path.exists() and not path.is_file()) or path.parent == Path("/dev"):
                raise OutputError(f"cannot write {path}: it is a folder or a device")
        with ExitStack() as cleanup:
            files: list[BinaryIO] = []
            for draft in drafts:
                files.append(draft.open("xb"))
                cleanup.callback(draft.unlink, missing_ok=True)
                cleanup.push(files[-1])
            yield files
            for file, draft, path in zip(files, drafts, paths, strict=True):
                file.flush()
                if path.exists():  # a power cut must not lose both the old file and the new
                    os.fsync(file.fileno())
                file.close()
                if path.exists() and not path.is_symlink():
                    shutil.copymode(path, draft)
            _replace_all(drafts, paths)
    except OSError as error:
        raise OutputError(f"cannot write {paths[-1]}: {error.strerror or error}") from error


def _replace_all(drafts: Sequence[Path], paths: Sequence[Path]) -> None:
    """The last rename decides: until it is done, the earlier ones can be taken back."""
    earlier = [(draft, path, _unused_name_beside(path)) for draft, path in zip(drafts, paths, strict=True)][
        :-1
    ]
    try:
        for draft, path, backup in earlier:
            if os.path.lexists(path):
                path.replace(backup)
            draft.replace(path)
        drafts[-1].replace(paths[-1])
    finally:
        for draft, path, backup in earlier:
            if not drafts[-1].exists():
                backup.unlink(missing_ok=True)
            elif os.path.lexists(backup):
                backup.replace(path)
            elif not draft.exists():
                path.unlink()


def _unused_name_beside(path: Path) -> Path:
    return path.parent / f".eopt-{os.urandom(8).hex()}.tmp"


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


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def check_writable(path: str | os.PathLike[str], sparing: Sequence[object] = ()) -> None:
    """Fails before the work rather than after it. The files in `sparing` must not be written over."""
    path = Path(path)
    if any(
        isinstance(other, str | os.PathLike) and Path(other).resolve() == path.resolve() for other in sparing
    ):
        raise OutputError(f"cannot write {path}: the same command uses that file for something else")
    if path.is_dir():
        raise OutputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise OutputError(f"cannot write {path}: there is no folder {path.parent}")
