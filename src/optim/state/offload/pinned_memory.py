"""Allocates pinned host memory of an exact size. torch's allocator rounds up to a power of two, and never frees."""

import ctypes
import itertools
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Sequence, Set

import torch
from torch import Tensor

from ....dist.sharding import get_local_tensor
from ....kernels._compat import make_non_owning_storage
from ....kernels.runtime.strides import round_up

ALIGNMENT = 128
"""In bytes: the size of a GPU's cache line."""
_PORTABLE = 1
"""cudaHostRegisterPortable: the memory counts as pinned on every GPU of the process."""


class PinnedArena(mmap.mmap):
    """Page-locked memory that lives as long as any tensor in it."""

    data_pointer: int
    _devices: Set[torch.device]
    _owner_pid: int | None = None

    def pin(self, devices: Set[torch.device]) -> None:
        self.data_pointer, self._devices = ctypes.addressof(ctypes.c_char.from_buffer(self)), devices
        self._register()
        _ARENAS[self.data_pointer] = self

    def _register(self) -> None:
        with torch.cuda.device(next(iter(self._devices))):
            if error := int(torch.cuda.cudart().cudaHostRegister(self.data_pointer, len(self), _PORTABLE)):
                raise MemoryError(
                    f"offload_state could not pin {len(self):,} bytes of host memory (CUDA error {error}). Free some, "
                    "quantize the state, or shard it over more machines."
                )
        self._owner_pid = os.getpid()

    def get_bytes(self, start: int, stop: int) -> Tensor:
        """Return a view that does not keep the memory alive."""
        storage = make_non_owning_storage(torch.frombuffer(self, dtype=torch.uint8, count=stop - start, offset=start))
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # A forked DataLoader worker cannot call CUDA, and an exiting interpreter may have unloaded torch.
        if is_finalizing() or self._owner_pid != os.getpid():
            return
        for device in self._devices:
            torch.cuda.synchronize(device)  # A step may still be writing the memory.
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(self.data_pointer)


_ARENAS: weakref.WeakValueDictionary[int, PinnedArena] = weakref.WeakValueDictionary()


def allocate_pinned(specs: Sequence[tuple[Sequence[int], torch.dtype]], devices: Set[torch.device]) -> list[Tensor]:
    """Return a tensor for each shape and dtype. They are adjacent in memory, and `devices` can access them."""
    sizes = [round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT) for shape, dtype in specs]
    if any(sizes):
        arena = PinnedArena(-1, sum(sizes))
        arena.pin(devices)
    # Each tensor has its own storage, because torch.save cannot write one storage with several dtypes.
    return [
        torch.frombuffer(arena, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)
        if math.prod(shape)
        else torch.empty(shape, dtype=dtype, device="cpu")
        for (shape, dtype), offset in zip(specs, itertools.accumulate(sizes, initial=0), strict=False)
    ]


def find_arena(tensor: Tensor) -> PinnedArena | None:
    """Return the arena that holds `tensor`, if `allocate_pinned` made it."""
    return next((arena for start, arena in _ARENAS.items() if 0 <= tensor.data_ptr() - start < len(arena)), None)


def copy_back_to_pinned(value: object, target: object) -> bool:
    """If `target` is in an arena, and `value` is a tensor like it on another device, copy `value` and return True."""
    if not (isinstance(value, Tensor) and isinstance(target, Tensor)):
        return False
    source, target = get_local_tensor(value), get_local_tensor(target)
    if source.is_cpu or (source.shape, source.dtype) != (target.shape, target.dtype) or find_arena(target) is None:
        return False
    target.copy_(source.detach())
    return True


def get_device_view(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a view on `device` of a tensor that is either there or pinned. The view does not keep it alive."""
    if tensor.device == device:
        return tensor
    view = torch.empty(0, dtype=tensor.dtype, device=device)
    return view.set_(
        make_non_owning_storage(tensor, device), int(tensor.storage_offset()), tensor.shape, tensor.stride()
    )
