"""Bytes, counts and sizes as people type and read them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from fractions import Fraction

from eopt.ir.errors import OptionError

TIME_UNITS = {"ns": 1, "µs": 10**3, "ms": 10**6, "s": 10**9}
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmgt", 1)
    for infix, base in (("", 1000), ("i", 1024))
}


def parse_bytes(size: str | int, what: str) -> int:
    match = re.fullmatch(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*([a-z]*)\s*", str(size).lower())
    if not match or match[2] not in _UNITS:
        raise OptionError(f"{what} {size!r} is no size; write a number and B, KB, KiB, MB, MiB, GB or GiB")
    return int(Fraction(match[1]) * _UNITS[match[2]])


def format_bytes(size: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(size) >= scale * (10 if unit == "GiB" else 1):
            return f"{size / scale:,.{0 if abs(size) >= 100 * scale else 1}f} {unit}"
    return f"{size:.0f} B"


def format_work(nanoseconds: float) -> str:
    unit, scale = unit_for(abs(nanoseconds), TIME_UNITS)
    return f"{nanoseconds / scale:,.{0 if abs(nanoseconds) >= 100 * scale or scale == 1 else 1}f} {unit}"


def unit_for(value: float, units: Mapping[str, int]) -> tuple[str, int]:
    return [(name, scale) for name, scale in units.items() if scale <= max(value, 1)][-1]


def format_count(count: float) -> str:
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6)):
        if count >= scale:
            return f"{count / scale:,.1f} {prefix}"
    return f"{count:,.0f}"


def dim_flags(sizes: Mapping[str, int]) -> str:
    return " ".join(f"--dim {shlex.quote(f'{name}={size}')}" for name, size in sizes.items())


def flag_bytes(size: int) -> str:
    """The shortest value for a flag that is at least `size` and at most 1% more."""
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if (count := -(-size // scale)) and count * scale <= size * 1.01:
            return f"{count}{unit}"
    return f"{size}B"
