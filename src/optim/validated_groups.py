"""The part of the base class that validates parameter groups, and describes the parameters in them."""

import functools
import inspect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ..dist.collectives import MeshDimGroup
from ..dist.sharding import ShardLayout
from ..dist.zero import make_zero_mesh
from . import options
from ._compat import get_version
from .backward import guards
from .options import Option
from .param_groups import find_misspelled_option, iterate_parameters, make_placeholder_name, parse_param_group
from .planning.flat_parameters import Shapes, get_original_shapes
from .planning.param_info import GetRecipe, Modes, ParamGroup, ParamInfo
from .planning.rank_agreement import list_optimizer_mesh_groups
from .rule import Recipe
from .state.checkpoint_format import FORMAT, FORMAT_KEY, OPTIMIZER_KEY


class ValidatedGroupsOptimizer(torch.optim.Optimizer):
    NAME: ClassVar[str]
    """Identifies the optimizer in checkpoints. The class's name cannot, because frameworks make subclasses."""
    OPTIONS: ClassVar[Mapping[str, Option]]
    """The options of a parameter group."""
    CONSTRUCTOR_ONLY: ClassVar[tuple[str, ...]] = ()
    """Arguments that a parameter group cannot override."""
    UNLISTED_DEFAULTS: ClassVar[tuple[str, ...]] = ()
    """Options that every group has and `defaults` lacks."""

    _shard_state: bool | dist.ProcessGroup | DeviceMesh
    _modes: Modes
    _zero_mesh: DeviceMesh | None = None
    _unlisted_defaults: Mapping[str, Any] = {}
    _original_shapes: Sequence[Shapes] = ()
    _shared_lr_version: int | None = None
    """The version of a tensor `lr` when it was copied for each group."""
    _param_ids: set[int] | None = None
    """Saves the constructor from collecting all earlier parameters for each group."""

    def _init_groups(self, groups: list[Any], defaults: dict[str, Any]) -> None:
        defaults = options.normalize(defaults, self.OPTIONS)
        self._check_options(defaults, "", defaults)
        omitted = options.get_omitted_values(self.OPTIONS)
        defaults = {name: value for name, value in defaults.items() if name not in omitted or value != omitted[name]}
        self._unlisted_defaults = {name: defaults.pop(name) for name in self.UNLISTED_DEFAULTS}
        self._param_ids = set()
        super().__init__(groups, defaults | self._make_tags())
        self._param_ids = None

    @classmethod
    def _own_options(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the group options among a constructor's `locals()`."""
        return {name: value for name, value in arguments.items() if name in cls.OPTIONS}

    def _recipe(self, layout: ShardLayout, group: ParamGroup, device: torch.device) -> Recipe:
        """Return how to update a parameter. It may depend on the global shape, never on the local one."""
        raise NotImplementedError

    def _list_recipe_getters(
        self, groups: Sequence[ParamGroup], states: Sequence[Mapping[str, Any]]
    ) -> Iterable[GetRecipe]:
        """Return the function that chooses the recipe of each parameter in `groups`, given its state."""
        return itertools.repeat(self._recipe, len(states))

    def _make_tags(self) -> dict[str, Any]:
        return {FORMAT_KEY: FORMAT, OPTIMIZER_KEY: self.NAME}

    def _get_constructor_only_names(self) -> set[str]:
        return {"execution", "shard_state", "grad_norm_group", *Modes._fields, *self.CONSTRUCTOR_ONLY}

    @torch.inference_mode(False)
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Validate `param_group`, fill in the defaults and append it. Its state is allocated at the next step.

        Args:
            param_group: a dict with the key "params", and any options that differ from the constructor's.
        """
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group is a dict, not a {type(param_group).__name__}.")
        index, param_ids = len(self.param_groups), self._param_ids
        if param_ids is None:
            param_ids = {id(tensor) for tensor, _, _ in iterate_parameters(self.param_groups)}
        tensors, names = parse_param_group(param_group, index, param_ids)
        self._check_group_keys(param_group, f"group {index}")
        # A dict that another optimizer has used carries that one's tags.
        group = {**self._unlisted_defaults, **self.defaults, **param_group, **self._make_tags(), "params": tensors}
        group = options.normalize(group, self.OPTIONS)
        self._check_groups([group], index)
        if names is None and index and "param_names" in self.param_groups[0]:
            names = [make_placeholder_name(index, position) for position in range(len(tensors))]
        if names is not None:
            group["param_names"] = names
        param_group.update(group)
        self.param_groups.append(param_group)
        self._original_shapes = [*self._original_shapes, get_original_shapes(tensors)]
        param_ids.update(map(id, tensors))
        if isinstance(lr := self.defaults["lr"], Tensor) and group["lr"] is lr:
            self._copy_shared_lr(lr)

    def _copy_shared_lr(self, lr: Tensor) -> None:
        """A scheduler fills a tensor `lr` in place, so groups that shared one would all get the last value."""
        groups = [group for group in self.param_groups if group["lr"] is lr]
        if len(groups) > 1:
            self._shared_lr_version = get_version(lr)
        for group in groups if self._shared_lr_version is not None else ():
            group["lr"] = lr.clone()

    def _check_shared_lr(self) -> None:
        if self._shared_lr_version is not None and get_version(self.defaults["lr"]) != self._shared_lr_version:
            raise RuntimeError('Each group has its own copy of the tensor lr; change group["lr"], not the original.')

    def _check_options(self, group: ParamGroup, location: str, defaults: ParamGroup) -> None:
        options.check(group, self.OPTIONS, location)
        group = options.fill_omitted(group, self.OPTIONS)
        if len(group["betas"]) != (count := len(self._get_default_betas() or defaults.get("betas", ()))):
            raise ValueError(f"betas must be {count} numbers for {self.NAME}, not {group['betas']!r}{location}.")
        if self._modes.step_in_backward:
            guards.check_options(group, location)
        self._check_group(group, location)

    @classmethod
    @functools.cache
    def _get_default_betas(cls) -> Sequence[float]:
        """Frameworks make subclasses whose constructors have other arguments, so look through the bases."""
        arguments = (
            inspect.signature(vars(base)["__init__"]).parameters for base in cls.__mro__ if "__init__" in vars(base)
        )
        defaults = (by_name["betas"].default for by_name in arguments if "betas" in by_name)
        return next((default for default in defaults if isinstance(default, Sequence)), ())

    def _check_group(self, group: ParamGroup, location: str) -> None:
        """Check a combination of values that are valid one by one. `location` names the group in error messages."""
        self._check_betas(group, location)
        if group.get("maximize") and "maximize" not in self.OPTIONS:
            raise ValueError(f"{self.NAME} does not support maximize=True{location}; negate the loss.")

    @staticmethod
    def _check_betas(group: ParamGroup, location: str) -> None:
        """Check any further constraint on valid `betas`. It runs whenever they change."""

    def _check_group_keys(self, group: ParamGroup, location: str) -> None:
        for key in group.keys() - {"params", "param_names", *self._get_constructor_only_names()}:
            if isinstance(key, str) and (name := find_misspelled_option(key, self.OPTIONS.keys())):
                raise ValueError(f"{key!r} in {location} would have no effect; did you mean {name!r}?")

    def _check_groups(self, groups: Sequence[ParamGroup], first_index: int = 0) -> None:
        defaults = {**self._unlisted_defaults, **self.defaults}
        for index, group in enumerate(groups, first_index):
            self._check_options(options.normalize(group, self.OPTIONS), f" (group {index})", defaults)
            for name in group.keys() & self._get_constructor_only_names():
                raise ValueError(f"{name} is an argument of the constructor only; remove it from group {index}.")
            if _get_grad_norm_modes(group) != _get_grad_norm_modes((self.param_groups if first_index else groups)[0]):
                raise ValueError(
                    f"Group {index} differs from group 0 in max_grad_norm or skip_nonfinite. They act on all "
                    "gradients together, so turn them on for every group or for none."
                )

    def _normalize_groups(self, groups: Sequence[dict[str, Any]]) -> None:
        """Convert options that were assigned after construction to their standard form."""
        static_options = {name: option for name, option in self.OPTIONS.items() if not option.is_dynamic}
        for group in groups:
            normalized = options.normalize(group, static_options)
            group.update({n: value for n, value in normalized.items() if type(value) is not type(group[n])})

    def _describe_parameters(
        self,
        groups: Sequence[dict[str, Any]],
        saved_states: Sequence[Mapping[str, Any]] = (),
        allows_meta: bool = False,
    ) -> list[ParamInfo]:
        """Check and return the parameters that need state. `saved_states` is the state that is being loaded."""
        self._normalize_groups(groups)
        self._check_groups(groups)
        zero_mesh, entries = self._get_zero_mesh(), list(iterate_parameters(groups))
        states = saved_states or [self.state.get(tensor, {}) for tensor, _, _ in entries]
        getters = self._list_recipe_getters(groups, states)
        views = [options.fill_omitted(group, self.OPTIONS) for group in groups]
        describe = functools.partial(
            ParamInfo.describe, zero_mesh=zero_mesh, modes=self._modes, allows_meta=allows_meta
        )
        return [
            describe(tensor, name, index, group_index, views[group_index], getter)
            for index, ((tensor, name, group_index), getter) in enumerate(zip(entries, getters, strict=True))
            if tensor.requires_grad or tensor.grad is not None or self.state.get(tensor) or states[index]
        ]

    def _get_zero_mesh(self) -> DeviceMesh | None:
        if self._shard_state is False:
            return None
        tensors = (tensor for group in self.param_groups for tensor in group["params"])
        device_type = next((tensor.device.type for tensor in tensors if not isinstance(tensor, DTensor)), None)
        if device_type == "meta":  # Only summary() accepts it.
            device_type = "cuda" if torch.cuda.is_available() else "cpu"
        if device_type and (self._zero_mesh is None or self._zero_mesh.device_type != device_type):
            self._zero_mesh = make_zero_mesh(self._shard_state, device_type)
        return self._zero_mesh

    def _list_mesh_groups(self) -> list[MeshDimGroup]:
        return list_optimizer_mesh_groups(self.param_groups, self._get_zero_mesh())


def _get_grad_norm_modes(group: ParamGroup) -> tuple[bool, bool]:
    return group["max_grad_norm"] is not None, group["skip_nonfinite"]
