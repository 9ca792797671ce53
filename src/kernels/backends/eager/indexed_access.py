"""Reads and writes the fields that are not plain views: those with indices, and sums. Nothing here synchronizes."""

import torch
from torch import Tensor


def _compute_offsets(view: Tensor, indices: Tensor, index_stride: int) -> tuple[Tensor, Tensor]:
    """Return the storage from the start of `view` on, and each element's offset in it. A negative index counts as 0."""
    offsets = indices.clamp(min=0).long() * index_stride
    for dim, (size, stride) in enumerate(zip(view.shape, view.stride(), strict=True)):
        if stride and size > 1:
            offsets += torch.arange(0, size * stride, stride, device=view.device).view(-1, *[1] * (view.ndim - dim - 1))
    remaining_numel = view.untyped_storage().nbytes() // view.itemsize - view.storage_offset()
    return view.as_strided((remaining_numel,), (1,)), offsets


def gather(view: Tensor, indices: Tensor, index_stride: int) -> Tensor:
    storage, offsets = _compute_offsets(view, indices, index_stride)
    return storage.take(offsets).masked_fill_(indices < 0, 0)


def scatter(view: Tensor, indices: Tensor, index_stride: int, values: Tensor) -> None:
    storage, offsets = _compute_offsets(view, indices, index_stride)
    is_selected = indices >= 0
    values = torch.where(is_selected, values.to(view.dtype), storage.take(offsets))
    # A boolean mask would synchronize. The other elements repeat the write of a selected one, if there is any.
    repeated = indices.argmax().view(1)
    offsets, values = (
        torch.where(is_selected, tensor, tensor.take(repeated)).flatten() for tensor in (offsets, values)
    )
    storage.scatter_(0, offsets, values)


def add_reduced(view: Tensor, values: Tensor) -> None:
    """Add `values` to `view`, summed over the dimensions in which its stride is 0."""
    shape = [size if stride else 1 for size, stride in zip(view.shape, view.stride(), strict=True)]
    view.as_strided(shape, view.stride()).add_(values.sum_to_size(shape))
