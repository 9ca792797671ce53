"""Loads a torch.distributed.checkpoint (DCP) directory with the keys that were saved, and not the optimizer's."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ....dist.consistency import raise_on_all_ranks
from ....dist.sharding import ShardLayout
from ...optimizer import ShardedOptimizer
from ...tracing.master_weights import MASTER_NAMES
from ..conversion import CODEC_SUFFIXES
from .matching import SavedGroup, match_saved_groups, match_ungrouped_options

_Path = tuple[str | int, ...]
_MOMENT_NAMES = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_avg_var", "momentum_buffer", "m", "s"}
_ELEMENTWISE_NAMES = {*_MOMENT_NAMES, *MASTER_NAMES, "state1", "state2"}


def load_dcp_state_dict(
    optimizer: ShardedOptimizer,
    checkpoint_id: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    key: str | None = "optimizer",
) -> None:
    """Read an optimizer's state dict from a DCP directory as it was saved, and pass it to `load_state_dict`.

    `dcp.load` fills only the keys that the optimizer already has, so it cannot load another optimizer's state, or
    state with other storage options. Call this on every rank. Each rank reads its local shards into host memory.

    Args:
        optimizer: the shardstep optimizer to load into. If a framework has wrapped it, pass the inner optimizer.
        checkpoint_id: the directory that `torch.distributed.checkpoint.save` (`dcp.save`) wrote.
        model: supplies the parameter names, if the checkpoint is keyed by names that `optimizer` lacks.
        key: the state dict's key in the dict that was passed to `dcp.save`, with dots between nested keys. None means
            that the state dict itself was passed.

    Raises:
        FileNotFoundError: `checkpoint_id` has no `.metadata` file.
        ValueError: there is no optimizer state dict under `key`, or it does not match the optimizer's parameters.
    """
    if not isinstance(optimizer, ShardedOptimizer):
        raise TypeError(
            f"optimizer must be a shardstep optimizer, not {type(optimizer).__name__}. If a framework has wrapped "
            "it, pass the inner optimizer."
        )
    with raise_on_all_ranks(optimizer._list_mesh_groups(), "read its checkpoint"):
        state_dict = _read_state_dict(optimizer, _CheckpointReader(checkpoint_id), model, key)
    optimizer.load_state_dict(state_dict)


class _CheckpointReader:
    def __init__(self, checkpoint_id: str | os.PathLike[str]) -> None:
        self._checkpoint_id = checkpoint_id
        try:
            self.metadata: Metadata = FileSystemReader(checkpoint_id).read_metadata()
        except (FileNotFoundError, NotADirectoryError) as error:
            raise FileNotFoundError(
                f"checkpoint_id={str(checkpoint_id)!r} has no .metadata file. Pass the directory that dcp.save wrote."
            ) from error

    def list_paths(self, key: str | None) -> dict[str, _Path]:
        """Return each item's path below `key`, by its flattened name."""
        paths: dict[str, _Path] = {}
        available_keys = set()
        for flat_name, path in (self.metadata.planner_data or {}).items():
            for depth, part in enumerate(path):
                if str(part).partition(".")[0] in ("state", "param_groups"):
                    prefix = ".".join(map(str, path[:depth])) or None
                    available_keys.update([prefix] if str(part).startswith("param_groups") else [])
                    if prefix == key:
                        paths[flat_name] = path[depth:]
        if key not in available_keys:
            hint = " or ".join(sorted(f"key={available_key!r}" for available_key in available_keys))
            raise ValueError(
                f"The checkpoint has no optimizer state dict under {key=}. "
                + (f"Pass {hint}." if hint else "It has none under any other key; check checkpoint_id.")
            )
        return paths

    def allocate(self, flat_name: str, param: Tensor | None = None, zero_mesh: DeviceMesh | None = None) -> Any:
        """Allocate an item in host memory: the local shard if it is sharded like `param`, or else the full tensor."""
        item = self.metadata.state_dict_metadata[flat_name]
        if not isinstance(item, TensorStorageMetadata):
            return None
        layout = ShardLayout.from_shape(item.size)
        has_codes = f"{flat_name.rpartition('_')[0]}_codes" in self.metadata.state_dict_metadata
        if param is not None and _is_sharded_like(param, flat_name.rpartition(".")[2], item.size, has_codes):
            layout = ShardLayout.from_tensor(param, zero_mesh).replace_shape(item.size)
        return layout.wrap_local(torch.empty(layout.local_shape, dtype=item.properties.dtype, device="cpu"))

    def read(self, items: dict[str, Any]) -> None:
        """Fill `items`. No collective runs, so ranks may read different items, as pipeline stages do."""
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is")
                load(items, storage_reader=FileSystemReader(self._checkpoint_id), planner=planner, no_dist=True)
        except CheckpointException as error:
            # It does not derive from Exception, so `raise_on_all_ranks` would not propagate it.
            raise RuntimeError(f"Cannot read checkpoint_id={str(self._checkpoint_id)!r}: {error}") from error


def _is_sharded_like(param: Tensor, name: str, shape: Sequence[int], has_codes: bool) -> bool:
    # A vector's shape does not distinguish its moments from lookup tables and other replicated state.
    if param.ndim < 2 or len(shape) < 2:
        return False
    if has_codes and name.endswith(CODEC_SUFFIXES):  # A moment of row values may be named "row_means".
        shard_dims = [getattr(placement, "dim", 0) for placement in getattr(param, "placements", ())]
        return max(shard_dims, default=0) < len(shape)
    # Under ZeRO, a wrapper's tensors are replicated like the parameter.
    return shape == param.shape and (isinstance(param, DTensor) or name in _ELEMENTWISE_NAMES)


def _read_state_dict(
    optimizer: ShardedOptimizer, reader: _CheckpointReader, model: nn.Module | None, key: str | None
) -> dict[str, Any]:
    paths = reader.list_paths(key)
    group_paths = {name: path for name, path in paths.items() if str(path[0]).startswith("param_groups")}
    saved_groups = _read_groups(optimizer, reader, group_paths, model)

    entries = [entry for group in saved_groups for entry in group.params]
    indices = {str(saved_key): index for index, (saved_key, _) in enumerate(entries)}
    state_paths, items, zero_mesh = {}, {}, optimizer._get_zero_mesh()
    for flat_name in (name for name in paths if name not in group_paths):
        if path := _find_state_path(paths[flat_name], indices):
            state_paths[flat_name] = path
            items[flat_name] = reader.allocate(flat_name, entries[int(path[0])][1], zero_mesh)
    reader.read(items)
    state: dict[int, Any] = {index: {} for index in range(len(entries))}
    for flat_name, path in state_paths.items():
        _set_nested(state, path, items[flat_name])
    groups = [
        {**group.options, "params": [indices[str(saved_key)] for saved_key, _ in group.params]}
        for group in saved_groups
    ]
    return {
        "state": {index: param_state for index, param_state in state.items() if param_state},
        "param_groups": groups,
    }


def _read_groups(
    optimizer: ShardedOptimizer, reader: _CheckpointReader, paths: Mapping[str, _Path], model: nn.Module | None
) -> list[SavedGroup]:
    items = {flat_name: reader.allocate(flat_name) for flat_name in paths}
    reader.read(items)
    nested: dict[str, Any] = {}
    for flat_name, path in paths.items():
        _set_nested(nested, path, items[flat_name])
    if "param_groups" in nested:
        return match_saved_groups(nested["param_groups"], optimizer.param_groups, model)
    # `flatten_optimizer_state_dict` saves "param_groups.<parameter name>.<option name>".
    options_by_name: dict[str, dict[str, Any]] = {}
    for flat_name, value in nested.items():
        param_name, _, option_name = flat_name.removeprefix("param_groups.").rpartition(".")
        options_by_name.setdefault(param_name, {})[option_name] = value
    return match_ungrouped_options(options_by_name, optimizer.param_groups, model)


def _find_state_path(path: _Path, indices: Mapping[str, int]) -> _Path | None:
    """Return the parameter's index and the keys below it, or None for another optimizer's parameter."""
    if path[0] == "state":
        return (indices[str(path[1])], *path[2:]) if len(path) > 2 and str(path[1]) in indices else None
    parts = str(path[0]).split(".")[1:]
    for part_count in range(len(parts) - 1, 0, -1):
        if (param_name := ".".join(parts[:part_count])) in indices:
            return (indices[param_name], *parts[part_count:])
    return None


def _set_nested(container: Any, path: _Path, value: Any) -> None:
    """In DCP's paths, an integer indexes a list and a string a dict."""
    for depth, part in enumerate(path, 1):
        if isinstance(container, list):
            container.extend([None] * (int(part) + 1 - len(container)))
        else:
            container.setdefault(part, None)
        if depth == len(path):
            container[part] = value
        elif container[part] is None:
            container[part] = [] if isinstance(path[depth], int) else {}
        container = container[part]
