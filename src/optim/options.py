"""The options of a parameter group, and their validation.

An optimizer declares its options in `OPTIONS`, a dict from each name to an `Option` that extends `COMMON`::

    OPTIONS = options.COMMON | {"eps": options.POSITIVE, "nesterov": options.FLAG}

Each added option, and `lr` and `weight_decay`, must be an argument of the constructor, which passes them on with
`super().__init__(params, self._own_options(locals()), common)`. `betas` is optional, and has as many elements as its
default. A rule reads a dynamic option with `step.hyperparameter(name)`. `_recipe` reads a static one from
`group[name]`, and passes it to the rule as a field.
"""

import collections
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_REQUIRED = object()


class CommonOptions(TypedDict, total=False):
    """The keyword arguments that every optimizer takes. `ShardedOptimizer` documents them."""

    max_grad_norm: float | None
    max_param_grad_norm: float | None
    skip_nonfinite: bool
    shard_state: bool | ProcessGroup | DeviceMesh
    grad_norm_group: bool | ProcessGroup | DeviceMesh | None
    state_dtype: torch.dtype | str | None
    master_weights: bool | str
    stochastic_rounding: bool
    seed: int
    decay_1d: bool
    cautious_weight_decay: bool
    offload_state: bool
    step_in_backward: bool
    track_update_stats: bool
    execution: str
    capturable: bool


class Option(NamedTuple):
    """The valid values of one option of a parameter group, and how a change to it takes effect."""

    expected: str
    """Describes the valid values, to complete the error message "<name> must be <expected>"."""
    accepts: Callable[[Any], bool]
    """Returns whether a value is valid. It receives the result of `convert`."""
    is_dynamic: bool = False
    """The value is a number in device memory, which `Step.hyperparameter` reads, so a change needs no new plan and no
    new CUDA graph. Otherwise the option is static: `_recipe` reads it, and a change causes a new plan."""
    convert: Callable[[Any], Any] = lambda value: value
    """Maps other spellings of a valid value, such as 1 for True, to that value."""
    omitted_value: Any = _REQUIRED
    """The value in a group that lacks the option. `make_omittable` sets it."""


def is_real(value: object) -> bool:
    """Return whether `value` is a real number, and not a bool or a tensor."""
    return type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool))


def make_number_option(expected: str, predicate: Callable[[float], bool]) -> Option:
    """Return a dynamic option whose value is a real number or a one-element floating-point tensor.

    Args:
        expected: describes the valid range, to complete "a number <expected>": for example "in (0, 1]".
        predicate: returns whether a number is in that range. It is not applied to a tensor on a GPU.
    """

    def is_valid(value: Any) -> bool:
        if type(value) is not float and isinstance(value, Tensor):
            # Reading a device tensor would synchronize with the host.
            return value.numel() == 1 and value.is_floating_point() and (not value.is_cpu or predicate(float(value)))
        return is_real(value) and predicate(value)

    return Option(f"a number {expected}", is_valid, is_dynamic=True)


def make_integer_option(minimum: int) -> Option:
    """Return a static option whose value is an integer. An integral float, such as 5.0, is converted.

    Args:
        minimum: the smallest valid value.
    """
    return Option(
        f"an integer of at least {minimum}",
        lambda value: is_real(value) and isinstance(value, numbers.Integral) and int(value) >= minimum,
        convert=lambda value: int(value) if type(value) is float and value.is_integer() else value,
    )


def make_choice_option(*choices: object) -> Option:
    """Return a static option with a fixed set of values.

    Args:
        *choices: the valid values, which must be hashable. A dtype may also be given by name, such as "bfloat16".
    """
    choice_by_spelling = {choice: choice for choice in choices}
    for dtype in (choice for choice in choices if isinstance(choice, torch.dtype)):
        choice_by_spelling |= {str(dtype): dtype, str(dtype).removeprefix("torch."): dtype}
    return Option(
        f"one of {', '.join(map(repr, choices))}",
        lambda value: any(isinstance(value, type(choice)) and value == choice for choice in choices),
        convert=lambda value: choice_by_spelling.get(value, value) if isinstance(value, int | float | str) else value,
    )


def make_optional(option: Option) -> Option:
    """Return an option that also accepts None. A rule reads None in a dynamic option as infinity.

    Args:
        option: the option that validates every other value.
    """
    return Option(f"None or {option.expected}", lambda value: value is None or option.accepts(value), *option[2:])


def make_omittable(option: Option, default: Any) -> Option:
    """Return an option that is left out of the groups if the constructor receives `default`.

    Use it to add an option to a released optimizer: `dcp.load` fails on a key that the checkpoint lacks.

    Args:
        option: the option that validates the values.
        default: the value that `_recipe` and the rules read for a group without the option.
    """
    return option._replace(omitted_value=default)


def get_omitted_values(options: Mapping[str, Option]) -> dict[str, Any]:
    """Return the value of each omittable option in a group that lacks it."""
    return {name: option.omitted_value for name, option in options.items() if option.omitted_value is not _REQUIRED}


def fill_omitted(group: Any, options: Mapping[str, Option]) -> Mapping[str, Any]:
    """Return a live view of `group` that has all of the `options`."""
    return collections.ChainMap(group, get_omitted_values(options))


FLAG = make_choice_option(True, False)
"""A static option: True or False."""
# Schedules that end at 0 may overshoot it by a rounding error.
NON_NEGATIVE = make_number_option("of at least 0", lambda x: -1e-15 <= x < math.inf)
"""A dynamic option: a finite number of at least 0."""
POSITIVE = make_number_option("above 0", lambda x: 0 < x < math.inf)
"""A dynamic option: a finite number greater than 0."""
DECAY_RATE = make_number_option("in [0, 1)", lambda x: 0 <= x < 1)
"""A dynamic option: a number in [0, 1)."""
FRACTION = make_number_option("in [0, 1]", lambda x: 0 <= x <= 1)
"""A dynamic option: a number in [0, 1]."""
BLOCK_SIZE = make_choice_option(*(2**power for power in range(3, 13)))
"""A static option: a quantization block size, which is a power of two from 8 to 4096."""


def is_one_dimensional_group(value: object) -> bool:
    """Return whether `value` is a process group or a 1-D mesh."""
    return isinstance(value, ProcessGroup) or (isinstance(value, DeviceMesh) and value.ndim == 1)


OPTIONAL_GROUP = Option(
    "None, False, a process group or a 1-D mesh",
    lambda value: value is None or value is False or is_one_dimensional_group(value),
)
"""A set of ranks, where None selects a default and False none."""

_MASTER_MODES = {
    **dict.fromkeys(["false", "none", "off"], "none"),
    **dict.fromkeys(["semi", "hybrid", "half"], "semi"),
    **dict.fromkeys(["true", "full", "fp32", "masterweight"], "full"),
    "split": "split",
}


def parse_master_mode(value: object) -> str | None:
    """Return the mode that `master_weights` selects: "none", "split", "semi" or "full", or None if it is invalid."""
    if not isinstance(value, bool | str):
        raise TypeError(f'master_weights must be False, "split", "semi" or "full" (True), not {value!r}.')
    return _MASTER_MODES.get(str(value).strip().lower())


_MAX_NORM = make_optional(make_number_option("above 0", lambda x: x > 0))
COMMON = {
    "lr": NON_NEGATIVE,
    "weight_decay": NON_NEGATIVE,
    "betas": Option(
        "a sequence of numbers in [0, 1)",
        lambda value: isinstance(value, Sequence) and bool(value) and all(map(DECAY_RATE.accepts, value)),
        is_dynamic=True,
        omitted_value=(),
    ),
    "max_grad_norm": _MAX_NORM,
    "max_param_grad_norm": make_omittable(_MAX_NORM, None),
    "skip_nonfinite": FLAG,
    "state_dtype": make_choice_option(None, *FLOAT_DTYPES),
    "master_weights": Option(
        'False, "split", "semi" or "full" (True)',
        lambda value: parse_master_mode(value) is not None,
        convert=lambda value: bool(value) if type(value) is int and value in (0, 1) else value,
    ),
    "stochastic_rounding": FLAG,
    "seed": make_integer_option(0),
    "decay_1d": FLAG,
    "cautious_weight_decay": make_omittable(FLAG, False),
}
"""The options that every optimizer has: `lr`, `betas`, `weight_decay`, and the group options of `ShardedOptimizer`."""
COMMON_DEFAULTS = {
    "max_grad_norm": None,
    "skip_nonfinite": False,
    "state_dtype": None,
    "master_weights": False,
    "stochastic_rounding": True,
    "seed": 1337,
    "decay_1d": True,
}


def to_builtin(value: Any) -> Any:
    """Convert NumPy, OmegaConf and YAML loader values to built-in types, which `torch.load` accepts by default."""
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, Tensor | bytes):
        return value
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return {key: to_builtin(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return (tuple if isinstance(value, tuple) else list)(map(to_builtin, value))
    return value


def normalize(values: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    """Return a copy of `values` in which each of the `options` is converted to its standard form."""
    return {
        name: options[name].convert(to_builtin(value)) if name in options else value for name, value in values.items()
    }


def check(values: Mapping[str, Any], options: Mapping[str, Option], location: str = "") -> None:
    """Raise `ValueError` if any of the `options` is invalid in `values`. `location` names the group in the message."""
    for name, option in options.items():
        if name not in values:
            if option.omitted_value is _REQUIRED:
                raise ValueError(f"The option {name!r} is missing{location}. Make it an argument of the constructor.")
        elif not option.accepts(value := values[name]):
            hint = ""
            if re.search(r"'[-+]?[\d.]+(e[-+]?\d+)?'", repr(value), re.IGNORECASE):
                hint = " It was given as a string; PyYAML reads 1e-3 as a string, and 1.0e-3 as a number."
            raise ValueError(f"{name} must be {option.expected}, not {value!r}{location}.{hint}")


def check_unsupported_argument(name: str, value: object, default: object, hint: str) -> None:
    """Raise `ValueError`, with `hint`, if an upstream argument that only supports `default` has another value."""
    if value is not default and value != default:
        raise ValueError(f"{name}={value!r} is not supported. {hint}")
