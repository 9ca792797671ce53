"""Keeps the groups' hyperparameters in device memory, where both eager steps and CUDA graphs read them."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.runtime.streams import is_capturing
from ...kernels.runtime.transfers import copy_to_device, make_host_tensor
from .._compat import foreach_copy
from ..options import DECAY_RATE, Option, check, get_omitted_values, normalize
from .param_info import ParamGroup

_PLAIN_TYPES = {float, int, type(None)}


class Hyperparameters:
    """A float64 table on each device, with a row for each group and a column for each dynamic option."""

    def __init__(
        self,
        options: Mapping[str, Option],
        check_betas: Callable[[ParamGroup, str], None],
        groups: Sequence[ParamGroup],
        devices: Sequence[torch.device],
    ) -> None:
        self._check_betas = check_betas
        self._options = {name: option for name, option in options.items() if option.is_dynamic}
        omitted = {name: value for name, value in get_omitted_values(self._options).items() if name != "betas"}
        required_names = [name for name in self._options if name not in (*omitted, "betas")]
        scalar_names, self._beta_count = [*required_names, *omitted], len(groups[0].get("betas", ()))
        self.names = (*scalar_names, *(f"beta{index + 1}" for index in range(self._beta_count)))
        self._get_required, self._omitted_values = operator.itemgetter(*required_names), omitted
        shape = (len(groups), len(self.names))
        self.tables = {device: torch.zeros(shape, dtype=torch.float64, device=device) for device in devices}
        self._flat_tables = [table.view(-1) for table in self.tables.values()]
        self._validators = [self._options[name].accepts for name in scalar_names] + [
            DECAY_RATE.accepts
        ] * self._beta_count
        self._uploaded_values: list[Any] = [math.nan] * math.prod(shape)
        self._captured_tensors: dict[int, Tensor] = {}

    def update(self, groups: Sequence[ParamGroup], first_index: int = 0) -> None:
        """Validate and upload the values that have changed. `first_index` is the index of `groups[0]`."""
        column_count = len(self.names)
        table_slice = slice(first_index * column_count, (first_index + len(groups)) * column_count)
        values: list[Any] = []
        for index, group in enumerate(groups, first_index):
            if len(betas := group.get("betas", ())) != self._beta_count:
                raise ValueError(f"betas must be {self._beta_count} numbers, not {betas!r} (group {index}).")
            values += *self._get_required(group), *itertools.starmap(group.get, self._omitted_values.items()), *betas
        device_tensors = {}
        if self._captured_tensors or not set(map(type, values)) <= _PLAIN_TYPES:
            for index, value in enumerate(values):
                if isinstance(value, Tensor):
                    if value.numel() != 1 or not value.is_floating_point():
                        self._check_groups(groups, first_index)
                    values[index] = _get_host_value(self.names[index % column_count], value)
                    if not value.is_cpu:
                        device_tensors[table_slice.start + index] = value
                self._update_captured_tensor(table_slice.start + index, value)

        uploaded_values = self._uploaded_values[table_slice]
        if values != uploaded_values:
            changed_indices = list(itertools.compress(itertools.count(), map(operator.ne, values, uploaded_values)))
            if not all(self._validators[index % column_count](values[index]) for index in changed_indices):
                self._check_groups(groups, first_index)
            beta_indices = (i for i in changed_indices if i % column_count >= column_count - self._beta_count)
            for group_index in {index // column_count for index in beta_indices}:
                self._check_betas(groups[group_index], f" (group {first_index + group_index})")
            host_values = make_host_tensor([math.inf if value is None else value for value in values], torch.float64)
            for flat_table in self._flat_tables:
                target = flat_table if len(values) == len(self._uploaded_values) else flat_table[table_slice]
                copy_to_device(host_values, target)
            self._uploaded_values[table_slice] = values
        if device_tensors:
            for flat_table in self._flat_tables:
                foreach_copy(
                    [flat_table[flat_index] for flat_index in device_tensors],
                    [tensor.reshape(()) for tensor in device_tensors.values()],
                )
            if is_capturing():
                self._captured_tensors.update(device_tensors)

    def _check_groups(self, groups: Sequence[ParamGroup], first_index: int) -> None:
        """Run the full validation. It is slow, but its error names the invalid option."""
        for index, group in enumerate(groups, first_index):
            check(normalize(group, self._options), self._options, f" (group {index})")

    def _update_captured_tensor(self, flat_index: int, value: Any) -> None:
        """A CUDA graph reads the tensor that the group held at capture, so copy a replacement value into it."""
        captured = self._captured_tensors.get(flat_index)
        if captured is not None and captured is not value and not is_capturing():
            captured.fill_(value.reshape(()) if isinstance(value, Tensor) else math.inf if value is None else value)


def _get_host_value(name: str, value: Tensor) -> float:
    """Return a CPU tensor's value, or a placeholder for a device tensor, which `update` copies on the device."""
    if not value.is_cpu:
        return -math.inf
    if is_capturing():
        raise RuntimeError(f"A CUDA graph cannot read {name} from a CPU tensor. Use a float, or a tensor on the GPU.")
    return float(value)
