"""Pickles torch's tensors that are not dense, as the dense ones that they are made of.

Those parts then travel as any tensor does. So the whole is rebuilt on whichever device they have
reached, and a reader with no GPU does not start CUDA.
"""

import copyreg
import sys
from collections.abc import Callable
from typing import Any


def reduce(tensor: Any) -> Any:
    """Reduce a sparse, nested or quantized tensor, or one with no data."""
    torch = sys.modules["torch"]
    if tensor.is_cuda and tensor.is_quantized:  # torch's own way pickles its storage whole
        if tensor.qscheme() == torch.per_tensor_affine:
            return _quantized, (tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point())
        by_channel = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return _quantized, (tensor.int_repr(), *by_channel, tensor.q_per_channel_axis())
    reduced = tensor.detach().__reduce_ex__(5)
    return reduced if tensor.layout is torch.strided else (_sparse, reduced)


def reduce_subclass(tensor: Any) -> Any:
    """Reduce a tensor that has a `__torch_dispatch__`, such as a DTensor."""
    torch = sys.modules["torch"]
    if not tensor.is_cuda or type(tensor) in copyreg.dispatch_table:
        return NotImplemented
    reduced = tensor.__reduce_ex__(5)
    if reduced[0] is not torch._tensor._rebuild_from_type_v2:
        return reduced
    rebuild, kind, args, state = reduced[1]
    if rebuild is torch._utils._rebuild_wrapper_subclass:
        leaves = torch.utils._pytree.tree_leaves(state)
        inner = next((each for each in leaves if getattr(each, "is_cuda", None) is True), None)
        return reduced if inner is None else (_wrapper, (kind, args, state, inner))
    if rebuild in (torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3):
        plain = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        plain.set_(tensor.untyped_storage(), *args[1:4])
        return reduced[0], (torch.Tensor.detach, kind, (plain,), state)
    return reduced


def _quantized(integers: Any, *parameters: Any) -> Any:
    import torch

    if len(parameters) == 2:
        return torch._make_per_tensor_quantized_tensor(integers, *parameters)
    return torch._make_per_channel_quantized_tensor(integers, *parameters)


def _wrapper(kind: type, args: tuple[Any, ...], state: object, inner: object) -> Any:
    import torch

    device = getattr(inner, "device", torch.device("meta"))  # a placeholder has none
    args = tuple(device if isinstance(each, torch.device) else each for each in args)
    rebuild: Any = torch._tensor._rebuild_from_type_v2
    return rebuild(torch._utils._rebuild_wrapper_subclass, kind, args, state)


def _sparse(rebuild: Callable[..., Any], parts: tuple[Any, ...]) -> Any:
    """Rebuild a sparse tensor. torch lists it for a `torch.load` to check, and so would keep it."""
    import torch

    tensor, unchecked = rebuild(*parts), torch._utils._sparse_tensors_to_validate
    unchecked[:] = [other for other in unchecked if other is not tensor]
    return tensor
