"""Collects the local gradients at every step, and uploads their data pointers."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...dist._compat import get_dtensor_local, get_dtensor_placements
from ...dist.sharding import get_local_grad, get_local_tensor
from ...kernels.runtime.streams import is_capturing
from ...kernels.runtime.transfers import copy_to_device, make_host_tensor
from .._compat import TensorGuard, make_tensor_guard
from .grad_placement import GradPlacementTracker
from .guards import get_tensor_format
from .param_info import ParamInfo, has_data_pointer, is_lazy

_get_grad = operator.attrgetter("grad")
_MAX_CONSECUTIVE_CAPTURES = 32
"""A CUDA graph capture cannot allocate persistent memory, so eager steps reserve this many pointer tables."""


class LocalGrads(NamedTuple):
    tensors: list[Any]
    """None where there is no gradient."""
    pointers: list[int]
    """0 where there is no gradient."""


class GradCollector:
    """Attributes describe the last call of `collect`.

    Attributes:
        has_temporaries: some of its tensors were made for that step, and do not outlive it.
        receive_only_indices: the replicas that lack a gradient here, and receive the one that the other ranks reduce.
    """

    def __init__(self, parameters: Sequence[ParamInfo], placement_tracker: GradPlacementTracker) -> None:
        self._parameters, self._last_placements = parameters, placement_tracker.last_placements
        self._tensors = [parameter.tensor for parameter in parameters]
        self._formats = [(get_local_tensor(p.tensor).shape, *p.grad_format) for p in parameters]
        self._dtensor_indices = [index for index, tensor in enumerate(self._tensors) if isinstance(tensor, DTensor)]
        self._placements = [parameters[index].layout.placements for index in self._dtensor_indices]
        self._empty_indices = [i for i, tensor in enumerate(self._tensors) if get_local_tensor(tensor).numel() == 0]
        self._guard: TensorGuard | None = None
        self._redistributed_indices: list[int] = []
        self.receive_only_indices: list[int] = []
        self.has_temporaries = False

    def collect(self) -> LocalGrads | None:
        """Return None if some gradient's shape, dtype or strides are not the planned ones."""
        grads = list(map(_get_grad, self._tensors))
        if not self.has_temporaries and self._guard is not None:
            local_grads = self._unwrap_dtensors(grads)
            if local_grads is not None and self._guard.check(*local_grads):
                return self._make_result(local_grads, list(map(Tensor.data_ptr, local_grads)))
        return self._collect_individually(grads)

    def _unwrap_dtensors(self, grads: list[Any]) -> list[Any] | None:
        if not self._dtensor_indices:
            return grads
        dtensors = grads if len(self._dtensor_indices) == len(grads) else [grads[i] for i in self._dtensor_indices]
        try:
            if list(map(get_dtensor_placements, dtensors)) != self._placements:
                return None
        except AttributeError:  # Some gradient is None, or is not a DTensor.
            return None
        if dtensors is grads:
            return list(map(get_dtensor_local, grads))
        return [get_dtensor_local(grad) if type(grad) is DTensor else grad for grad in grads]

    def _collect_individually(self, grads: list[Any]) -> LocalGrads | None:
        local_grads, has_lazy_grad = list(grads), False
        for index, grad in enumerate(grads):
            if grad is None:
                continue
            if isinstance(grad, DTensor) != isinstance(self._tensors[index], DTensor):
                return None
            parameter = self._parameters[index]
            self._last_placements.pop(parameter.tensor, None)
            if isinstance(grad, DTensor) and grad.placements != parameter.layout.placements:
                self._last_placements[parameter.tensor] = grad.placements
                local_grads[index] = get_dtensor_local(grad).new_empty(self._formats[index][0])
            local_grad = local_grads[index] = get_local_grad(local_grads[index])
            if not has_data_pointer(local_grad) or get_tensor_format(local_grad) != self._formats[index]:
                return None
            if is_lazy(local_grad):
                local_grads[index], has_lazy_grad = _materialize(local_grad), True
        self._redistributed_indices = [i for i in self._dtensor_indices if self._tensors[i] in self._last_placements]
        self.receive_only_indices = [
            index
            for index in self._redistributed_indices
            if grads[index] is None and self._parameters[index].layout.spec.replicated_mesh_dims
        ]
        for index in self.receive_only_indices:
            shape, dtype, strides = self._formats[index]
            local_grads[index] = get_local_tensor(self._tensors[index]).new_empty_strided(shape, strides, dtype=dtype)
        self.has_temporaries = has_lazy_grad or bool(self._redistributed_indices)
        if not self.has_temporaries and all(grad is not None for grad in grads):
            self._guard = make_tensor_guard(local_grads)
        return self._make_result(local_grads, [0 if grad is None else grad.data_ptr() for grad in local_grads])

    def collect_one(self, index: int) -> Tensor | None:
        """Return one local gradient in its planned format, or None if only a new plan or a collective can give that."""
        tensor, (shape, dtype, strides) = self._tensors[index], self._formats[index]
        grad = tensor.grad
        assert grad is not None
        if getattr(grad, "placements", None) != getattr(tensor, "placements", None):
            return None
        local_grad = get_local_grad(grad)
        if not has_data_pointer(local_grad) or torch.promote_types(local_grad.dtype, dtype) != dtype:
            return None
        if get_tensor_format(local_grad) != self._formats[index] or is_lazy(local_grad):
            return local_grad.new_empty_strided(shape, strides, dtype=dtype).copy_(local_grad)
        return local_grad

    def _make_result(self, local_grads: list[Any], pointers: list[int]) -> LocalGrads:
        for index in self._empty_indices:  # An empty shard has no data pointer, but its step count must advance.
            pointers[index] = int(local_grads[index] is not None)
        return LocalGrads(local_grads, pointers)

    def redistribute(self, grads: LocalGrads) -> None:
        """Fill the temporaries of gradients whose placements are not their parameters'. A rank without one adds 0."""
        for index in self._redistributed_indices:
            parameter = self._parameters[index]
            grad, layout = parameter.tensor.grad, parameter.layout
            if not isinstance(grad, DTensor):
                placements = self._last_placements[parameter.tensor]
                grad = torch.distributed.tensor.zeros(
                    layout.shape, dtype=self._formats[index][1], device_mesh=layout.mesh, placements=placements
                )
            local_grad = get_dtensor_local(grad.redistribute(placements=layout.placements))
            if (target := grads.tensors[index]) is not None:
                target.copy_(local_grad)


def _materialize(lazy: Tensor) -> Tensor:
    """Return a copy with the same strides, even those that repeat elements."""
    copy = torch.empty_strided(lazy.shape, lazy.stride(), dtype=lazy.dtype, device=lazy.device)
    flat_view = (copy.untyped_storage().nbytes() // copy.itemsize,), (1,)
    copy.as_strided(*flat_view).copy_(lazy.detach().as_strided(*flat_view))
    return copy


class GradPointerTable:
    """Keeps the device's table of gradient data pointers current.

    Attributes:
        captured: for each CUDA graph, the pointers at capture and the tensor that its replays copy into the table.
    """

    def __init__(self, table: Tensor) -> None:
        self._table = table
        self._uploaded_pointers: list[int] | None = None
        self._reserved_tables: list[Tensor] = []
        self._has_other_writers = False
        self.captured: list[tuple[list[int], Tensor]] = []

    def upload(self, pointers: list[int]) -> None:
        if is_capturing():
            if not self._reserved_tables:
                raise RuntimeError(f"Run an eager step at least once in {_MAX_CONSECUTIVE_CAPTURES} captures.")
            graph_table = copy_to_device(make_host_tensor(pointers, torch.int64), self._reserved_tables.pop())
            self.captured.append((pointers, graph_table))
            self._table.copy_(graph_table)
            self._has_other_writers = True  # Any replay overwrites the table.
            return
        if missing_count := _MAX_CONSECUTIVE_CAPTURES - len(self._reserved_tables):
            self._reserved_tables += self._table.new_empty(missing_count, len(pointers)).unbind()
        if self._has_other_writers or pointers != self._uploaded_pointers:
            copy_to_device(make_host_tensor(pointers, torch.int64), self._table)
            self._uploaded_pointers = pointers

    def upload_slice(self, start: int, pointers: list[int]) -> None:
        """Write part of the table. A CUDA graph gets the pointers as constants."""
        target, self._has_other_writers = self._table[start : start + len(pointers)], True
        if is_capturing():
            for element, pointer in zip(target.unbind(), pointers, strict=True):
                element.fill_(pointer)
        else:
            copy_to_device(make_host_tensor(pointers, torch.int64), target)
