"""Dicts that report their changes, where polling would be too slow or, during a CUDA graph replay, impossible."""

import functools
from collections.abc import Callable, Set
from typing import Any, Self

from torch import Tensor

from .state.offload.pinned_memory import copy_back_to_pinned


def _wrap_with_notification(method: Any) -> Any:
    @functools.wraps(method)
    def call_and_notify(self: "ObservableDict", *args: Any) -> Any:
        key_count, result = len(self._select_observed(self.keys())), method(self, *args)
        if len(self._select_observed(self.keys())) != key_count:
            self._notify()
        return result

    return call_and_notify


class ObservableDict(dict[Any, Any]):
    """Calls `on_change` after any entry is added, replaced or removed. Its copies are plain dicts."""

    on_change: Callable[["ObservableDict"], None] | None = None
    observed_keys: Set[Any] | None = None
    """If given, changes to other keys are not reported."""

    def _select_observed(self, keys: Set[Any]) -> Set[Any]:
        return keys if self.observed_keys is None else keys & self.observed_keys

    def _notify(self) -> None:
        if self.on_change:
            self.on_change(self)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.update({key: value})

    def update(self, *args: Any, **kwargs: Any) -> None:
        changes = {key: value for key, value in dict(*args, **kwargs).items() if self.get(key, self) is not value}
        super().update(changes)
        if self._select_observed(changes.keys()):
            self._notify()

    def __ior__(self, other: Any) -> Self:  # type: ignore[misc]
        self.update(other)
        return self

    __delitem__, pop, popitem = map(_wrap_with_notification, (dict.__delitem__, dict.pop, dict.popitem))
    clear, setdefault = map(_wrap_with_notification, (dict.clear, dict.setdefault))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (dict(self),)


class ParamState(ObservableDict):
    """One parameter's state. Lightning and others move each tensor to the GPU, which must not undo `offload_state`."""

    def __setitem__(self, key: Any, value: Any) -> None:
        if not copy_back_to_pinned(value, self.get(key)):
            super().__setitem__(key, value)


class ObservableState(ObservableDict):
    """An optimizer's `state`. Like torch's `defaultdict`, it creates a parameter's dict on first access."""

    def __missing__(self, param: Tensor) -> ParamState:
        param_state = ParamState()
        dict.__setitem__(self, param, param_state)
        return param_state

    def wrap_param_states(self) -> None:
        """Replace any plain dict that a framework or a user has assigned with a `ParamState`."""
        self.update(
            {
                param: ParamState(param_state)
                for param, param_state in self.items()
                if not isinstance(param_state, ParamState)
            }
        )
