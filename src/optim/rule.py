"""The API for writing an update rule, and the clipping, rounding and quantization that are traced around it."""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch

from ..kernels import ops
from ..kernels.fields import VECTOR_LEVELS
from ..kernels.ops import Field, Level, Number, Value
from ..kernels.program import Blocking, Program, partition_graph
from ..kernels.stochastic_rounding import generate_random_bits, round_stochastically
from .tracing.config import MatrixSpec as MatrixSpec
from .tracing.config import TraceConfig as TraceConfig
from .tracing.grad_clipping import clip_grad, is_grad_norm_finite, is_param_grad_norm_finite
from .tracing.master_weights import MASTER_NAMES, load_master_weight, store_master_weight

if TYPE_CHECKING:
    from .executors.base import Bucket, DeviceContext
    from .executors.matrix.matrix_transform import MatrixTransform
    from .planning.param_info import ParamInfo

PARAM, GRAD, STAGED = "<param>", "<grad>", "<staged>"
"""Field names. `STAGED` is the workspace through which one rule of a recipe passes a tensor to the next."""
SLOT_INDICES = "<slot indices>"
"""With row selection, the field that holds the index of each row in `STAGED`."""
STEP_COUNT = "step"
"""The state key of the step count."""
STATISTIC_NAMES = ("grad_rms", "update_rms", "weight_rms")
"""What `track_update_stats` measures, in the order of the columns of `DeviceTables.statistics`."""


def is_state(name: str) -> bool:
    """Return whether a field or counter is saved. Those with names in angle brackets last for one step."""
    return not name.startswith("<")


def make_slot_indices_field(level: Level) -> Field:
    return Field(SLOT_INDICES, torch.int32, level)


class Rule(abc.ABC):
    """The mathematics of an update, written once for every backend, dtype and sharding.

    A subclass is a frozen dataclass whose fields are its static options. Equal rules share a trace and its kernels.
    `__call__` runs when a step is planned, on symbolic values. It can branch on the rule's fields with `if`, and on
    traced values with `ops.where`. Python's operators and the functions of `shardstep.kernels.ops` combine the values.

    Example:
        >>> from dataclasses import dataclass
        >>> import torch
        >>> from shardstep import ShardedOptimizer
        >>> from shardstep.kernels import ops
        >>> from shardstep.optim import options
        >>> from shardstep.optim.rule import Recipe, Rule
        >>> @dataclass(frozen=True)
        ... class RMSpropRule(Rule):
        ...     centered: bool
        ...
        ...     def __call__(self, step):
        ...         g, beta = step.grad, step.hyperparameter("alpha")
        ...         v = step.average("square_avg", g * g, beta, squared=True)
        ...         if self.centered:
        ...             v = ops.maximum(v - step.average("grad_avg", g, beta) ** 2, 0.0)
        ...         step.descend(step.lr * g / (ops.sqrt(v) + step.hyperparameter("eps")))
        >>> class RMSprop(ShardedOptimizer):
        ...     NAME = "RMSprop"
        ...     OPTIONS = options.COMMON | dict(alpha=options.DECAY_RATE, eps=options.POSITIVE, centered=options.FLAG)
        ...
        ...     def __init__(self, params, lr=0.01, alpha=0.99, eps=1e-8, weight_decay=0.0, centered=False, **common):
        ...         super().__init__(params, self._own_options(locals()), common)
        ...
        ...     def _recipe(self, layout, group, device):
        ...         return Recipe("rmsprop", (RMSpropRule(group["centered"]),))
        >>> param = torch.nn.Parameter(torch.zeros(2))
        >>> param.grad = torch.tensor([3.0, -4.0])
        >>> RMSprop([param]).step()
        >>> param.detach()
        tensor([-0.1000,  0.1000])
    """

    advances: ClassVar[bool] = True
    """Whether the rule increments the step count. In a recipe with several rules, exactly one does."""

    @abc.abstractmethod
    def __call__(self, step: Step) -> None:
        """Describe the update: read the inputs from `step`, update the moments, and call `step.descend` once."""


class Codec(abc.ABC):
    """The quantized storage format of one moment. All-zero storage must decode to zeros."""

    @abc.abstractmethod
    def decode(self, step: Step, name: str) -> Value:
        """Load the fields of moment `name`, and return its dequantized value."""

    @abc.abstractmethod
    def encode(self, step: Step, name: str, value: Value) -> None:
        """Quantize `value`, and add the fields of moment `name` to `step.stores`."""


class Quantization(NamedTuple):
    """The quantized moments of one parameter."""

    codecs: tuple[tuple[str, Codec], ...]
    """The name of each quantized moment, with its codec."""
    blocking: Blocking
    """The size of the blocks that share a scale."""


class Recipe(NamedTuple):
    """How to update one parameter: the return value of an optimizer's `_recipe(layout, group, device)`.

    `_recipe` may depend on the group's static options and on the global shape `layout.shape`, never on the local shape.
    An element-wise optimizer needs only the first two fields: `Recipe("name", (MyRule(),))`.
    """

    label: str
    """The name of the update in `summary()`."""
    rules: tuple[Rule, ...]
    """One rule for an element-wise update. With `matrix_transform`, the rule before it and the rule after it."""
    quantization: Quantization | None = None
    """The moments to store quantized, for example from `make_8bit_quantization`. The rules need no change."""
    replicated_state: Mapping[str, tuple[tuple[int, ...], torch.dtype]] = {}
    """The shape and dtype, by state key, of tensors that no rule accesses and that every rank stores unsharded."""
    state_flags: Mapping[str, bool] = {}
    """Constant entries to add to the parameter's state."""
    has_independent_shards: bool = False
    """Each shard is updated as a separate parameter, so the ranks need not agree on the step count."""
    matrix_spec: MatrixSpec | None = None
    """The matrices that `matrix_transform` receives, and that row and column values refer to. Without it, dim 0 has
    the rows, and all other dims are flattened into the columns."""
    matrix_transform: MatrixTransform | None = None
    """What runs on each full matrix of `matrix_spec`, between the first rule and the second."""
    make_bucket: Callable[[ParamInfo, DeviceContext], Bucket] | None = None
    """Builds a separate bucket for the parameter, if its update is neither element-wise nor a matrix transform."""
    lr_scale: str | None = None
    """The name of the option that the rules multiply `lr` by, for `summary()`."""


class Step:
    """One step of one parameter, as traced values: the argument of `Rule.__call__`.

    Element-wise values are float32, whatever the storage dtypes. A moment needs no declaration: its first use allocates
    a tensor of zeros with the parameter's shape and sharding, under its name in `optimizer.state[param]`. A moment of
    row or column values, such as those of `ops.row_mean`, has one float32 entry for each row or column instead.

    Attributes:
        weight: the parameter before the step, read from the master weight if there is one.
        grad: the gradient, after clipping by `max_grad_norm` and `max_param_grad_norm`.
        lr: the group's learning rate.
        weight_decay: the group's weight decay, or 0.0 where `decay_1d=False` turns it off.
        count: the step count: 1 on the parameter's first step, 2 on its second, and so on.
        param_dtype: the parameter's `torch.dtype`. It is not traced, so a rule can branch on it.
        counters: the new value, by name, of each per-parameter scalar. Assigning to it creates a float64 state entry
            that starts at 0, and `ops.counter(name)` reads its value before the step.
        stores: the value to write to each `ops.Field`. Codecs and recipes with several rules add to it.
        updated_moments: the new unrounded value, by name, of each moment that the rule has stored so far.
        measured_values: the value whose RMS `track_update_stats` reports, by the name of the statistic.
        selection_scores: with `MatrixSpec.selection`, the first rule assigns the row sum by which rows are selected.
        codecs: the codec of each quantized moment, by name.
        block_size: the number of elements in a quantization block, or 0 without quantization.
    """

    def __init__(self, config: TraceConfig, quantization: Quantization | None, advances: bool) -> None:
        self._config = config
        self.codecs = dict(quantization.codecs) if quantization else {}
        self.block_size = quantization.blocking.block if quantization else 0
        self.stores: dict[Field, Value] = {}
        self.updated_moments: dict[str, Value] = {}
        self._moment_fields: dict[str, Field] = {}
        self.selection_scores: Value | None = None
        self._quantized_names: set[str] = set()
        self.param_dtype = config.param_dtype
        self.lr = self.hyperparameter("lr")
        self.weight_decay = self.hyperparameter("weight_decay") if config.applies_weight_decay else 0.0

        self.count = ops.counter(STEP_COUNT) + 1.0 if advances else ops.counter(STEP_COUNT)
        self.counters = {STEP_COUNT: self.count} if advances else {}

        grad, param = ops.load(Field(GRAD, config.grad_dtype)), Field(PARAM, config.param_dtype)
        self.grad = clip_grad(grad, config.clips_grad_norm, config.clips_param_grad_norm)
        self.weight = load_master_weight(param, config.master_format) if config.master_format else ops.load(param)
        self.measured_values = {"grad_rms": grad} if advances else {}

    def hyperparameter(self, name: str) -> Value:
        """Return the current value of one of the group's dynamic options.

        Args:
            name: its key in the optimizer's `OPTIONS`. The elements of `betas` are "beta1", "beta2" and so on.
        """
        return ops.hyperparameter(name)

    def compute_bias_correction(self, beta: Value) -> Value:
        """Return `1 - beta**count`, the divisor that removes the bias of a moving average that started at 0.

        Args:
            beta: the decay rate of the moving average.
        """
        return 1.0 - ops.power_of_positive(beta, self.count)

    def load_moment(self, name: str, *, squared: bool = False, level: Level = Level.ELEMENT) -> Value:
        """Return a moment's value before this step, dequantized if necessary.

        Args:
            name: the moment's state key.
            squared: the moment holds squares, which would underflow float16, so it is stored in float32 instead. The
                first access to a moment decides this.
            level: `ops.Level.ROW` or `ops.Level.COLUMN` for a moment with one entry for each row or column.
        """
        if name in (STEP_COUNT, *MASTER_NAMES):
            raise ValueError(f"The state key {name!r} is reserved; give the moment another name.")
        if level not in (Level.ELEMENT, *VECTOR_LEVELS):
            raise ValueError(f"The level of moment {name!r} must be Level.ELEMENT, ROW or COLUMN, not {level!r}.")
        dtype = self._config.moment_dtype
        dtype = torch.float32 if level in VECTOR_LEVELS or (squared and dtype == torch.float16) else dtype
        field = self._moment_fields.setdefault(
            name, Field(name, dtype, Level.ELEMENT if name in self.codecs else level)
        )
        if field.level != level:
            raise ValueError(
                f"The moment {name!r} has one entry for each {field.level.name.lower()}, and is also used with one "
                f"for each {level.name.lower()}. Pass the same level to load_moment() as the stored value has."
            )
        if name in self.codecs:
            self._quantized_names.add(name)
            return self.codecs[name].decode(self, name)
        return ops.load(field)

    def store_moment(self, name: str, value: Value) -> Value:
        """Store a moment's new value, and return it unrounded. A rule can store each moment once.

        Args:
            name: the moment's state key.
            value: the new value. It is rounded to `state_dtype`, or quantized, when it is written.
        """
        if name in self.updated_moments:
            raise ValueError(
                f"The rule updates moment {name!r} twice; combine the two into one store_moment() or average()."
            )
        if not isinstance(value, Value) or value.level == Level.TENSOR:
            raise ValueError(f"The moment {name!r} is given one scalar; assign it to step.counters[{name!r}] instead.")
        self.load_moment(name, level=_get_moment_level(value))
        self.updated_moments[name] = value
        return value

    def average(self, name: str, sample: Value, beta: Value, *, squared: bool = False) -> Value:
        """Update a moment to `beta * moment + (1 - beta) * sample`, and return the new value unrounded.

        Args:
            name: the moment's state key.
            sample: the value to add to the exponential moving average. If it has one entry for each row or column, so
                does the moment.
            beta: the decay rate.
            squared: as in `load_moment`.
        """
        old_value = self.load_moment(name, squared=squared, level=_get_moment_level(sample))
        return self.store_moment(name, interpolate(old_value, sample, beta))

    def store_matrix(self, value: Value) -> Value:
        """In the rule before a matrix transform, such as Muon's, pass `value` to it, and return it unrounded.

        Args:
            value: an element-wise value.
        """
        if (field := self._get_staged_field("store_matrix")) in self.stores:
            raise ValueError("The rule calls store_matrix() twice; combine the two values and call it once.")
        self.stores[field] = _broadcast_like(value, self.weight)
        return value

    def load_matrix(self) -> Value:
        """In the rule after a matrix transform, return its result. Rows that `row_fraction` left out are 0."""
        return ops.load(self._get_staged_field("load_matrix"))

    def _get_staged_field(self, method_name: str) -> Field:
        if self._config.staged_field is None:
            raise ValueError(f"The rule calls {method_name}(), but its recipe has no matrix_transform.")
        return self._config.staged_field

    def descend(self, update: Value, lr: Number | None = None) -> None:
        """Set the parameter to `weight * (1 - lr * weight_decay) - update`. A rule can call this once.

        It also applies `decay_1d` and `cautious_weight_decay`, writes the master weight, and rounds to the parameter's
        dtype.

        Args:
            update: the value to subtract, already multiplied by the learning rate.
            lr: the learning rate for weight decay. None is the group's, and 0.0 turns the decoupled decay off.
        """
        param, weight = Field(PARAM, self.param_dtype), self.weight
        if param in self.stores:
            raise ValueError("The rule calls descend() twice; add the two updates and call it once.")
        if self._config.applies_weight_decay:
            decayed = weight * (1.0 - (self.lr if lr is None else lr) * self.weight_decay)
            if self._config.has_cautious_weight_decay:
                # Chen et al., 2025, "Cautious Weight Decay". The product of two small values would underflow.
                decayed = ops.where(
                    ((update < 0.0) & (weight > 0.0)) | ((update > 0.0) & (weight < 0.0)), weight, decayed
                )
            weight = decayed
        weight -= update
        self.measured_values |= {"update_rms": _broadcast_like(update, weight), "weight_rms": weight}
        if self._config.master_format:
            self.stores |= store_master_weight(param, self._config.master_format, weight)
        else:
            self.stores[param] = self._round_for_store(param, weight)

    def generate_random_bits(self, purpose: str) -> Value:
        """Return random bits for each element, as an integer value. They do not depend on the sharding.

        Args:
            purpose: selects an independent sequence. The bits also depend on `seed`, the parameter, the step count and
                the element's global index. Rounding uses the names of the moments, so choose another string.
        """
        return generate_random_bits(ops.constant("random_stream"), self.count, purpose)

    def _round_for_store(self, field: Field, value: Value) -> Value:
        if field.dtype == torch.float32 or not self._config.stochastic_rounding:
            return value
        return round_stochastically(value, field.dtype, self.generate_random_bits(field.name))

    def encode_moments(self) -> None:
        """Round or quantize the updated moments into `stores`. `trace` calls this after the rule; a rule does not."""
        for name, value in self.updated_moments.items():
            if name in self.codecs:
                self.codecs[name].encode(self, name, value)
            else:
                self.stores[self._moment_fields[name]] = self._round_for_store(self._moment_fields[name], value)


def _get_moment_level(value: Number) -> Level:
    return value.level if isinstance(value, Value) and value.level in VECTOR_LEVELS else Level.ELEMENT


def _broadcast_like(value: Value, elements: Value) -> Value:
    is_elementwise = isinstance(value, Value) and value.level == Level.ELEMENT
    return value if is_elementwise else ops.where(elements > 0.0, value, value)


def interpolate(old: Value, new: Number, beta: Value) -> Value:
    """Return `beta * old + (1 - beta) * new`."""
    return beta * old + (1.0 - beta) * new


@functools.cache
def trace(rule: Rule, config: TraceConfig, quantization: Quantization | None) -> Program:
    """Run `rule` on symbolic values, and return the program that the backends execute."""
    step = Step(config, quantization, rule.advances)
    rule(step)
    for name in (name for name, value in step.counters.items() if value.level != Level.TENSOR):
        raise ValueError(f"step.counters[{name!r}] must be one scalar for each parameter; reduce it with ops.total.")
    step.encode_moments()
    conditions = [is_grad_norm_finite()] * (config.clips_grad_norm or config.skips_nonfinite)
    conditions += [is_param_grad_norm_finite()] * config.clips_param_grad_norm
    conditions += [ops.is_active()] * config.is_replicated
    measured_values = step.measured_values if config.tracks_update_stats else {}
    statistics = [ops.statistic(STATISTIC_NAMES.index(name), x * x) for name, x in measured_values.items()]
    return partition_graph(
        stores=tuple(step.stores.items()),
        counters=tuple(step.counters.items()),
        totals=(*statistics, *([] if step.selection_scores is None else [step.selection_scores])),
        predicate=functools.reduce(operator.and_, conditions) if conditions else None,
        blocking=quantization.blocking if quantization and step._quantized_names else None,
    )
