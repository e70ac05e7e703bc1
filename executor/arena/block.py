"""The one block of memory that a run's tensors live in."""

from __future__ import annotations

import math

import numpy as np

from eopt.executor.arena.layout import ALIGNMENT, Layout, Slot
from eopt.executor.arena.values import Boxed, Bytes, RuntimeTensor, Value
from eopt.executor.room import require_room
from eopt.ir.elements import byte_size
from eopt.ir.errors import CheckError

POISON = 0xFF  # NaN in the usual float types, and -1 in the signed integers


class Arena:
    """`used_bytes` is the end of the highest byte written. With `poison`, a freed slot is overwritten."""

    def __init__(self, layout: Layout, *, poison: bool = False) -> None:
        require_room(layout.height, "the arena")
        memory = np.empty(layout.height + ALIGNMENT, np.uint8)
        self._memory = memory[-memory.ctypes.data % ALIGNMENT :]
        self._slots = {name: slot for part in layout.walk() for slot in part.slots for name in slot.tensors}
        self._poison = poison
        self.used_bytes = 0

    def holds(self, name: str) -> bool:
        return name in self._slots

    def tensor(self, name: str, dtype: int, shape: tuple[int, ...]) -> RuntimeTensor:
        """Room for a tensor that is about to be written: its slot, or else new memory."""
        size = byte_size(dtype, math.prod(shape))
        return RuntimeTensor(
            dtype, shape, self._room(name, size) if self.holds(name) else np.empty(size, np.uint8)
        )

    def store(self, name: str, value: Value) -> Value:
        """A copy of `value` that lasts as long as `name` does."""
        if isinstance(value, Boxed):
            return value
        tensor = self.tensor(name, value.dtype, value.shape)
        np.copyto(tensor.data, value.data)
        return tensor

    def free(self, slot: Slot) -> None:
        if self._poison:
            self._memory[slot.offset : slot.offset + slot.size] = POISON

    def _room(self, name: str, size: int) -> Bytes:
        slot = self._slots[name]
        if size > slot.size:
            raise CheckError(
                f"tensor {name!r} outgrew its slot: it needs {size:,} bytes but has {slot.size:,}"
            )
        if size:
            self.used_bytes = max(self.used_bytes, slot.offset + size)
        return self._memory[slot.offset : slot.offset + size]
