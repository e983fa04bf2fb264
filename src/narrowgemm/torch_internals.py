"""Every private name of torch that the package uses, so that a new torch breaks one file at most.

The exceptions are the protected members through which any `torch.nn.Module` or `ParallelStyle` is
extended, such as `_parameters` and `_apply`. tests/project/test_torch_internals.py lists them, and
fails on any other private name outside this file.

Most names here are plain aliases: they cost a call nothing, and torch.compile knows them by
identity.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree

# Names that only buy speed. Each has a slower public equivalent, for a torch that lacks it.


def _optional(module: str, name: str) -> Any:
    with contextlib.suppress(ImportError):
        return getattr(importlib.import_module(module), name, None)
    return None


_TensorGuards = _optional("torch._C._dynamo.guards", "TensorGuards")
_current_cuda_device = _optional("torch._C", "_cuda_getDevice") or torch.cuda.current_device

# The address of the current stream of the CUDA device with a given index.
current_raw_stream: Callable[[int], int] = _optional("torch._C", "_cuda_getCurrentRawStream") or (
    lambda index: torch.cuda.current_stream(index).cuda_stream
)
# False only if autocast is off for every type of device.
may_autocast: Callable[[], bool] = _optional("torch._C", "_is_any_autocast_enabled") or (
    lambda: True
)


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """A fast test that other tensors are like these, or None if this torch has none.

    It compares types, devices, dtypes, shapes, strides, `requires_grad` and dispatch keys.
    """
    if _TensorGuards is None:
        return None
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Allocates tensors of one shape, as the code that torch.compile writes does.

    Most of the time of `torch.empty` goes on parsing its arguments and dispatching.
    """
    anywhere = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    make = _optional("torch._C._dynamo.guards", f"_empty_strided_{device.type}")
    if make is None or device.type not in ("cpu", "cuda"):
        return anywhere
    strides = torch.empty(shape, device="meta").stride()
    on_current_device = functools.partial(make, shape, strides, dtype)
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return on_current_device
    index = device.index
    return lambda: on_current_device() if _current_cuda_device() == index else anywhere()


# Tracing and autograd.


def is_traced() -> bool:
    """Whether something is recording or transforming operators, and must see ours."""
    return (
        # Every other tracer of torch.compile and torch.export is on the dispatch stack.
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


is_jit_tracing = _is_tracing
# Those of torch.vmap, and of the older one behind `is_grads_batched`.
VMAP_DISPATCH_KEYS = ("FuncTorchBatched", "Batched")


def is_tracked_by_func_grad(tensor: Tensor) -> bool:
    return torch._C._functorch.is_gradtrackingtensor(tensor) and tensor.requires_grad


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is also true under torch.compile."""
    return torch.compiler._is_exporting_flag


def is_dynamo_imported() -> bool:
    return "torch._dynamo" in sys.modules


def in_forward_mode_ad() -> bool:
    return forward_ad._current_level >= 0


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def let_compilers_look_up_torch() -> None:
    """Makes Dynamo and Inductor look torch's functions up now. They do so once, and remember."""
    import torch._inductor.kernel.mm
    import torch._inductor.kernel.mm_grouped

    torch._dynamo.trace_rules.get_torch_obj_rule_map()


# Guards, which torch.compile evaluates before each run of a graph.


def guard_graph_input(
    argument: str,
    tensor: Tensor,
    holds: Callable[[Tensor], bool],
    require: Callable[[str, Tensor], None],
) -> None:
    """Lets the graph that Dynamo is tracing run only if `holds` is true of an input.

    That input is `tensor`, or the one of which it is a view. A tensor that the graph computes gets
    no guard. Nothing is added to the graph. Where the guard fails, Dynamo traces again, and the
    caller gets the `ValueError` of `require`.
    """
    from torch._dynamo.comptime import comptime

    comptime(_guard_graph_input)


class _BadGraphInput(ValueError, AssertionError):
    """Dynamo lets an AssertionError through, and would report a ValueError as its own bug."""


def _guard_graph_input(context: Any) -> None:
    from torch._dynamo.guards import install_guard

    found = _graph_input_under(context.get_local("tensor").as_proxy().node)
    if found is None or type(found.example).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return  # the latter is another tracer's stand-in, which has no memory
    holds, require = [context.get_local(name).as_python_constant() for name in ("holds", "require")]
    if not holds(found.example):
        try:
            require(context.get_local("argument").as_python_constant(), found.example)
        except ValueError as error:
            raise _BadGraphInput(*error.args) from None
    else:
        install_guard(found.source.make_guard(_guard_builder(holds)))


def _graph_input_under(node: Any) -> Any:
    """Dynamo's record of the input whose storage a node's tensor shares, or None."""

    def storage_of(node: Any) -> torch.UntypedStorage | None:
        values = pytree.tree_leaves(node.meta.get("example_value"))  # `split` gives several views
        # A subclass such as DTensor has no storage of its own.
        is_plain = values and type(values[0]) is torch._subclasses.FakeTensor
        return values[0].untyped_storage() if is_plain and has_storage(values[0]) else None

    if (storage := storage_of(node)) is None:
        return None
    while node is not None and node.op != "placeholder":
        node = next((each for each in node.all_input_nodes if storage_of(each) is storage), None)
    return None if node is None else node.meta.get("grapharg")


@functools.cache  # Dynamo drops a repeated guard only if its builder is the same object
def _guard_builder(holds: Callable[[Tensor], bool]) -> Callable[..., None]:
    return functools.partial(_add_guard, holds=holds)


def _add_guard(builder: Any, guard: Any, holds: Callable[[Tensor], bool]) -> None:
    """At the root, since Dynamo skips a Parameter's own guards while its module is unchanged."""
    code = [f"{holds.__name__}({builder.arg_ref(guard)})"]
    names = {**torch._dynamo.guards._get_closure_vars(), holds.__name__: holds}
    builder.add_python_lambda_leaf_guard_to_root(code, code, closure_vars=names)


# Containers of tensors, and tensor subclasses.

pytree = _pytree
# False for sparse tensors, and for the wrappers that vmap and torch.func.grad make.
has_storage = torch._C._has_storage
# autograd's tensor of zeros, which has a storage of the right size and no memory behind it.
is_zero_tensor = Tensor._is_zerotensor
make_wrapper_subclass = Tensor._make_wrapper_subclass
without_subclass_torch_function = torch._C.DisableTorchFunctionSubclass


def mark_as_parameter(tensor: Tensor) -> None:
    """How `Parameter` makes a tensor of a subclass pass for one of its own."""
    vars(tensor)["_is_param"] = True


def is_operator(func: object) -> bool:
    """Whether it is one of `torch.ops`, which is what a traced graph calls."""
    return isinstance(func, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket))


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def tensors_on_storage(storage: torch.UntypedStorage) -> int:
    """How many tensors refer to a storage. Its Python object holds one more reference."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


# Operators.

# A view that autograd takes for a new tensor.
unsafe_view = torch.ops.aten._unsafe_view
# Stays in an exported graph, and checks a tensor's dtype each time that it runs.
assert_tensor_metadata = torch.ops.aten._assert_tensor_metadata
aten_scaled_mm = torch.ops.aten._scaled_mm
aten_scaled_mm_v2 = torch.ops.aten._scaled_mm_v2
# The Python function as it is at import, before `patch_torch` can replace it.
scaled_mm = torch._scaled_mm
# The names in the module `torch` of its scaled products, which `patch_torch` replaces.
SCALED_MM, SCALED_GROUPED_MM = "_scaled_mm", "_scaled_grouped_mm"
SCALED_MM_V2, SCALED_GROUPED_MM_V2 = "_scaled_mm_v2", "_scaled_grouped_mm_v2"


def max_over_ranks(tensor: Tensor, group: str) -> Tensor:
    """An all-reduce that torch.compile can trace, over the process group of that name."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(tensor, "max", group))


def extension_path() -> str:
    """The file of torch's Python extension, which is linked to all of torch's libraries."""
    return torch._C.__file__
