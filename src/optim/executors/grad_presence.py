"""Keeps step counts and replicas equal when a parameter has a gradient on some ranks only."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ...dist.collectives import MeshDimGroup
from ...dist.consistency import Collective
from ...dist.sharding import ShardLayout
from ...kernels.runtime.transfers import upload
from ...kernels.runtime.work_items import DeviceTables
from ..planning.param_info import ParamInfo


class SlotAllReduce:
    """All-reduces the rows `slots` of a table over one process group."""

    def __init__(self, group: MeshDimGroup, table: Tensor, slots: Sequence[int], op: Any = ReduceOp.MAX) -> None:
        self._group, self._table, self._op = group, table, op
        self._view = table[slots[0] : slots[-1] + 1]
        self._indices = None if len(self._view) == len(slots) else upload(slots, torch.int64, table.device)
        self.collective = Collective(group, f"all-reduce of {len(slots)} rows of {table.dtype}")

    def run(self) -> None:
        rows = self._view if self._indices is None else self._table.index_select(0, self._indices)
        self._group.all_reduce(rows, self._op)
        if self._indices is not None:
            self._table.index_copy_(0, self._indices, rows)


class GradPresence:
    """Sets `DeviceTables.active_flags` on the device, with one all-reduce for each mesh dimension.

    A parameter takes the step if any shard has a gradient; the other shards keep their values. If only some
    replicas of a shard have a gradient, the parameter skips the step on all ranks.
    """

    def __init__(self, parameters: Sequence[ParamInfo], tables: DeviceTables) -> None:
        self._tables = tables
        slots_by_layout = collections.defaultdict[ShardLayout, list[int]](list)
        for slot, parameter in enumerate(parameters, 1):
            if parameter.layout.mesh is not None and not parameter.recipe.has_independent_shards:
                slots_by_layout[parameter.layout].append(slot)
        replica_slots, shard_slots = (collections.defaultdict[MeshDimGroup, list[int]](list) for _ in range(2))
        for layout, slots in slots_by_layout.items():
            for group in layout.get_groups(layout.spec.replicated_mesh_dims):
                replica_slots[group] += slots
            for group in layout.get_groups(layout.spec.sharded_mesh_dims):
                shard_slots[group] += slots
        if replica_slots or shard_slots:
            tables.active_flags = torch.ones_like(tables.grad_pointers)
        self._flags = tables.grad_pointers.new_zeros(len(tables.grad_pointers), 2)
        self._has_grad, self._lacks_grad = self._flags.unbind(1)
        self._replica_reductions = [
            SlotAllReduce(group, self._flags, sorted(replica_slots[group])) for group in sorted(replica_slots)
        ]
        self._shard_reductions = [
            SlotAllReduce(group, tables.active_flags, sorted(shard_slots[group])) for group in sorted(shard_slots)
        ]
        self.collectives = [reduction.collective for reduction in self._replica_reductions + self._shard_reductions]

    def update(self, receive_only_indices: Sequence[int]) -> None:
        """At `receive_only_indices` this rank has no gradient, but receives the other ranks' reduced one."""
        if not self.collectives:
            return
        grad_pointers, active_flags = self._tables.grad_pointers, self._tables.active_flags
        if self._replica_reductions:
            torch.ne(grad_pointers, 0, out=self._has_grad)
            torch.eq(grad_pointers, 0, out=self._lacks_grad)
            for index in receive_only_indices:
                self._flags[index + 1].zero_()
            for reduction in self._replica_reductions:
                reduction.run()
            # 0 without a gradient, 1 with one, and 2 if the replicas differ.
            torch.addcmul(self._has_grad, self._has_grad, self._lacks_grad, out=active_flags)
        else:
            torch.ne(grad_pointers, 0, out=active_flags)
        for reduction in self._shard_reductions:
            reduction.run()
        if self._replica_reductions:
            active_flags.bitwise_and_(1)
