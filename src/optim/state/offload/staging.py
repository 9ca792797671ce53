"""How kernels reach offloaded state: in place over the host link, or in a device buffer that copy engines fill.

In place is faster, and takes no device memory. But the kernel occupies the multiprocessors while it waits for the link,
so it cannot overlap a backward pass as a copy does.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ....dist.sharding import get_local_tensor
from ....kernels.runtime.streams import SideStream
from ....kernels.runtime.strides import round_up
from ...planning.param_info import ParamInfo
from .pinned_memory import ALIGNMENT, PinnedArena, find_arena, get_device_view

BUFFER_COUNT = 3
"""One buffer receives state, one is being updated, and one returns its state to the host."""
KernelState = dict[Tensor, dict[str, Any]]


def make_kernel_state(parameters: Sequence[ParamInfo], state: Mapping[Tensor, dict[str, Any]]) -> KernelState:
    """Return each parameter's state as kernels access it, which is in place for offloaded tensors."""
    kernel_state = {parameter.tensor: state[parameter.tensor] for parameter in parameters}
    for parameter in (parameter for parameter in parameters if parameter.is_offloaded):
        param_state, device = state[parameter.tensor], parameter.device
        views = {name: get_device_view(get_local_tensor(param_state[name]), device) for name in parameter.state_specs}
        kernel_state[parameter.tensor] = views | {name: param_state[name] for name in parameter.saved_counter_names}
    return kernel_state


class StagedState:
    """The location of one bucket's state in a staging buffer. Its copies run on that buffer's stream."""

    def __init__(self, parameters: Sequence[ParamInfo], state: Mapping[Tensor, dict[str, Any]]) -> None:
        entries = [
            (p.tensor, name, get_local_tensor(state[p.tensor][name])) for p in parameters for name in p.state_specs
        ]
        self._entries = sorted((entry for entry in entries if entry[2].numel()), key=lambda entry: entry[2].data_ptr())
        self.nbytes = sum(round_up(tensor.nbytes, ALIGNMENT) for _, _, tensor in self._entries)
        self._copies: list[tuple[Tensor, Tensor]] = []

    def bind(self, buffer: Tensor, stream: SideStream, kernel_state: KernelState) -> None:
        """Point `kernel_state` at `buffer`, and merge the copies of tensors that are adjacent on the host."""
        self._stream, offset = stream, 0
        spans: list[tuple[PinnedArena, int, int]] = []
        for param, name, tensor in self._entries:
            kernel_state[param][name] = buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            arena, nbytes = find_arena(tensor), round_up(tensor.nbytes, ALIGNMENT)
            assert arena is not None
            start = tensor.data_ptr() - arena.data_pointer
            is_adjacent = bool(spans) and spans[-1][0] is arena and spans[-1][2] == start
            spans.append((arena, spans.pop()[1] if is_adjacent else start, start + nbytes))
            offset += nbytes
        host_spans = [arena.get_bytes(start, stop) for arena, start, stop in spans]
        self._copies = list(zip(host_spans, buffer[:offset].split(list(map(len, host_spans))), strict=True))
        self._entries = []  # A plan must not keep the state alive.

    def upload(self) -> None:
        """The copy waits only for the buffer, so it runs ahead of the gradients whenever the host does."""
        with self._stream.use_stream():
            for host_span, device_span in self._copies:
                device_span.copy_(host_span, non_blocking=True)
        self._stream.make_current_stream_wait()

    def download(self) -> None:
        self._stream.wait_for_current_stream()
        with self._stream.use_stream():
            for host_span, device_span in self._copies:
                host_span.copy_(device_span, non_blocking=True)


def bind_to_buffers(
    staged_states: Sequence[StagedState], device: torch.device, kernel_state: KernelState
) -> list[SideStream]:
    """Allocate the staging buffers, assign them in rotation, and return their streams."""
    streams = []
    for index in range(min(BUFFER_COUNT, len(staged_states))):
        members = list(itertools.islice(staged_states, index, None, BUFFER_COUNT))
        buffer = torch.empty(max(member.nbytes for member in members), dtype=torch.uint8, device=device)
        streams.append(SideStream(device, index, "staging"))
        for member in members:
            member.bind(buffer, streams[-1], kernel_state)
    return streams
