"""CUDA side streams. On other devices, the work runs sequentially."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@functools.cache
def _get_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class SideStream:
    """A stream whose work may overlap that of the current stream and of other side streams."""

    def __init__(self, device: torch.device, index: int = 0, purpose: str = "side") -> None:
        self._stream = _get_stream(device, f"{purpose} {index}") if device.type == "cuda" else None

    def wait_for_current_stream(self) -> None:
        """Make this stream wait for the work already queued on the current stream."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())

    def wait_for_streams(self, streams: Iterable[torch.cuda.Stream]) -> None:
        for stream in streams:
            assert self._stream is not None
            self._stream.wait_stream(stream)

    def make_current_stream_wait(self) -> None:
        """Make the current stream wait for the work already queued on this stream."""
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)

    def use_stream(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()


@contextlib.contextmanager
def run_outside_capture(device: torch.device) -> Iterator[None]:
    """During CUDA graph capture, run the body once, immediately, and make every replay wait for it."""
    event = torch.cuda.Event(external=True)
    with torch.cuda.stream(_get_stream(device, "uncaptured")):
        yield
        event.record()
    torch.cuda.current_stream().wait_event(event)
    _CAPTURED_EVENTS.append(event)


_CAPTURED_EVENTS: list[torch.cuda.Event] = []
