"""The private torch and Triton APIs that this package uses. Each has a contract test.

Dynamo, Inductor and Triton take seconds to import, and Triton is optional, so the functions import them.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Grid = tuple[int, int, int]
InductorKernel = Callable[[list[Tensor]], Sequence[Tensor]]
"""Clears the list of inputs that it is given."""

foreach_copy = torch._foreach_copy_
assume_while_tracing: Callable[[bool], None] = torch._check
"""Makes symbolic tracing treat a condition on sizes as true."""


def make_non_owning_storage(tensor: Tensor, device: torch.device | None = None) -> torch.types.Storage:
    """Return a storage on `device` that aliases the storage of `tensor`, without keeping it alive."""
    storage = tensor.untyped_storage()
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device or tensor.device, storage.nbytes())


# Triton


def bind_triton_launch(compiled: Any, data_pointers: Sequence[int]) -> Callable[[Grid, Sequence[object]], None]:
    """Return a function that launches a `CompiledKernel`, already launched once, on the current device's stream.

    It skips Triton's argument specialization and launch hooks. `data_pointers` precede the arguments of each call.
    """
    run, get_stream, device_index = compiled.run, torch._C._cuda_getCurrentRawStream, torch.cuda.current_device()
    launch_metadata = enter_hook = exit_hook = None
    bound_args = launch_metadata, enter_hook, exit_hook, *data_pointers

    def launch(grid: Grid, args: Sequence[object]) -> None:
        run(*grid, get_stream(device_index), compiled.function, compiled.packed_metadata, *bound_args, *args)

    return launch


def make_unchecked_descriptor_type() -> Any:
    """Return a `TensorDescriptor` subclass without its validation, which takes a quarter of a launch's time."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    class UncheckedDescriptor(TensorDescriptor):  # type: ignore[misc]
        def __post_init__(self) -> None:
            """The CUDA driver repeats the validation."""

    return UncheckedDescriptor


# Inductor


def get_compile_lock() -> contextlib.AbstractContextManager[object]:
    """Return the lock that `torch.compile` holds. Tracing is not thread-safe."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def compile_with_inductor(
    function: Callable[..., list[Tensor]], example_inputs: Sequence[Tensor], options: Mapping[str, object]
) -> InductorKernel:
    """Trace `function` with symbolic sizes, and return the generated code without AOTAutograd's wrappers."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch.fx.experimental.proxy_tensor import make_fx

    compiled_graphs: list[Any] = []

    def compile_and_record(*args: Any, **kwargs: Any) -> Any:
        compiled_graphs.append(compile_fx_inner(*args, **kwargs))
        return compiled_graphs[-1]

    graph = make_fx(function, tracing_mode="symbolic")(*example_inputs)
    symbolic_inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    compile_fx(graph, symbolic_inputs, compile_and_record, dict(options))
    kernel: InductorKernel = compiled_graphs[0].current_callable
    return kernel


@contextlib.contextmanager
def use_register_bitcasts() -> Iterator[None]:
    """Make Inductor bitcast vectors in registers. Its own bitcast copies each lane through memory, which stalls."""
    from torch._inductor.codegen.cpp import CppVecOverrides
    from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP
    from torch._inductor.virtualized import V

    # Inductor looks up the scalar version by this function's name.
    def to_dtype_bitcast(vector: Any, dtype: torch.dtype, src_dtype: torch.dtype) -> str:
        register_count, cpp_type = V.kernel._get_num_vectors(dtype), DTYPE_TO_CPP[dtype]
        vector_type = f"Vectorized<{cpp_type}>" if register_count == 1 else f"VectorizedN<{cpp_type},{register_count}>"
        return f"[&]{{ at::vec::{vector_type} cast; std::memcpy(&cast, &{vector}, sizeof cast); return cast; }}()"

    overrides: Any = CppVecOverrides
    original = inspect.getattr_static(overrides, "to_dtype_bitcast")
    overrides.to_dtype_bitcast = staticmethod(to_dtype_bitcast)
    try:
        yield
    finally:
        overrides.to_dtype_bitcast = original
