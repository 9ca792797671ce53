"""The guards that confirm, at every step, that a plan still describes the optimizer.

They take most of a small step's time, so they use `map` over C functions in place of loops.
"""

import copy
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from ...dist._compat import get_dtensor_local
from ...dist.sharding import get_local_tensor
from .._compat import make_tensor_guard
from ..options import Option
from ..state.checkpoint_format import FORMAT_KEY
from .param_info import ParamGroup, ParamInfo

OptimizerState = Mapping[Tensor, dict[str, Any]]
_get_requires_grad, _get_params = operator.attrgetter("requires_grad"), operator.itemgetter("params")


def _is_identical(actual: Iterable[object], expected: Sequence[object]) -> bool:
    actual = list(actual)
    return len(actual) == len(expected) and all(map(operator.is_, actual, expected))


def list_clipping_modes(group: ParamGroup) -> tuple[bool, bool]:
    """Return the static part of the clipping options: whether each is on."""
    return group["max_grad_norm"] is not None, group.get("max_param_grad_norm") is not None


class ParamGroupGuard:
    """Checks the parameters and the static options that a plan was built from. They are the same on all ranks."""

    def __init__(
        self,
        groups: Sequence[ParamGroup],
        options: Mapping[str, Option],
        parameters: Sequence[ParamInfo],
        constructor_only_names: Set[str],
    ) -> None:
        self._constructor_only_names = constructor_only_names
        self._static_names = [name for name, option in options.items() if not option.is_dynamic]
        self._signatures = copy.deepcopy([self._get_signature(group) for group in groups])
        self._tensors = list(itertools.chain.from_iterable(map(_get_params, groups)))
        planned_indices = {parameter.param_index for parameter in parameters}
        self._frozen_tensors = [tensor for index, tensor in enumerate(self._tensors) if index not in planned_indices]

    def _get_signature(self, group: ParamGroup) -> tuple[object, ...]:
        # An assigned key that would have no effect fails the comparison, and the planner's error then names it.
        key_checks = group.keys().isdisjoint(self._constructor_only_names), group.get("maximize")
        static_options = list(map(group.get, self._static_names))
        return static_options, list_clipping_modes(group), len(group["params"]), group[FORMAT_KEY], key_checks

    def check_group(self, index: int, group: ParamGroup) -> bool:
        return self._get_signature(group) == self._signatures[index]

    def check(self, groups: Sequence[ParamGroup]) -> bool:
        return (
            list(map(self._get_signature, groups)) == self._signatures
            and _is_identical(itertools.chain.from_iterable(map(_get_params, groups)), self._tensors)
            and not any(map(_get_requires_grad, self._frozen_tensors))
            and all(tensor.grad is None for tensor in self._frozen_tensors)
        )


def get_tensor_format(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.stride()


class TensorMetadataGuard:
    """Checks the data pointers, dtypes and strides of parameters and state, which assigning to `.data` changes."""

    def __init__(self, parameters: Sequence[ParamInfo], state: OptimizerState) -> None:
        self._dtensors = [p.tensor for p in parameters if isinstance(p.tensor, DTensor)]
        self._plain_tensors = [p.tensor for p in parameters if not isinstance(p.tensor, DTensor)]
        self._plain_tensors += [get_local_tensor(state[p.tensor][name]) for p in parameters for name in p.state_specs]
        self._counters = [state[p.tensor][name] for p in parameters for name in p.saved_counter_names]
        self._freed_tensors = [p.tensor for p in parameters if p.has_freed_storage(state[p.tensor])]
        tensors = self._list_tensors()
        self._pointers, self._formats = self._list_pointers(tensors), list(map(get_tensor_format, tensors))
        self._guard = make_tensor_guard(tensors)

    def _list_tensors(self) -> list[Tensor]:
        return (
            [*self._plain_tensors, *map(get_dtensor_local, self._dtensors)] if self._dtensors else self._plain_tensors
        )

    def _list_pointers(self, tensors: list[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, itertools.chain(tensors, self._counters)))

    def check(self) -> bool:
        tensors = self._list_tensors()
        if self._list_pointers(tensors) != self._pointers or any(t.grad is not None for t in self._freed_tensors):
            return False
        if not self._guard.check(*tensors):
            if list(map(get_tensor_format, tensors)) != self._formats:
                return False
            self._guard = make_tensor_guard(tensors)
        return True
