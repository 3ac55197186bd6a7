"""PyTorch tensors to and from bytes. Only this module imports PyTorch."""

from collections.abc import Iterator

import torch

from keyvouch.tensors.dtypes import BY_TORCH, Bytes, DType
from keyvouch.tensors.layout import Entry
from keyvouch_attest.errors import InputError


def tensor_over(entry: Entry, buffer: Bytes, offset: int) -> torch.Tensor:
    dtype, shape = getattr(torch, entry.dtype.torch or "", None), entry.shape
    if dtype is None:
        raise InputError(
            f'this PyTorch has no type for {entry.name!r}, which is {entry.dtype.name}: use "np"'
        )
    if entry.dtype.bits == 4:  # PyTorch's element is a pair of values
        if shape[-1] % 2:
            raise InputError(f'PyTorch needs an even last dimension in {entry.name!r}: use "np"')
        shape = [*shape[:-1], shape[-1] // 2]
    count = (entry.end - entry.start) // entry.dtype.alignment
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # A storage for each tensor: a view of a shared one would make torch.save write them all.
    return torch.frombuffer(buffer, dtype=dtype, count=count, offset=offset).view(shape)


def describe(name: str, tensor: torch.Tensor) -> tuple[DType | None, list[int]]:
    # A distributed or quantised subclass keeps its values somewhere other than its own storage.
    wrapped = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wrapped or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise InputError(f"cannot save {name!r}: it is not a plain, dense tensor with data")
    dtype, shape = BY_TORCH.get(str(tensor.dtype)), list(tensor.shape)
    if dtype and dtype.bits == 4:
        shape = [*shape[:-1], 2 * shape[-1]] if shape else [2]
    return dtype, shape


def pieces(tensor: torch.Tensor, most_bytes: int) -> Iterator[Bytes]:
    """The tensor's bytes in row-major order, copying no more than `most_bytes` at a time."""
    tensor = tensor.detach()
    if not tensor.numel():
        return
    in_place = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj()
    if in_place or tensor.nbytes <= most_bytes:
        plain = tensor.cpu().resolve_conj().resolve_neg()
        if plain.element_size() == 1:  # the newest types cannot be copied under their own names
            plain = plain.view(torch.uint8)
        # Not flatten(), which keeps the stride of a lone element; view() would refuse that.
        yield plain.contiguous().as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy()
    elif len(tensor) == 1:
        yield from pieces(tensor[0], most_bytes)
    else:
        for rows in tensor.split(max(1, most_bytes * len(tensor) // tensor.nbytes)):  # type: ignore[no-untyped-call]
            yield from pieces(rows, most_bytes)
