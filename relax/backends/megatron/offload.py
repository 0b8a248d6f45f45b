"""Frees the storage of tensors and refills it later, so that all of Megatron's views into it stay valid."""

from collections.abc import Iterable

import torch


class OffloadedTensors:
    """Until `restore`, the tensors must not be touched: they have their shapes, but no memory."""

    def __init__(self, keep: Iterable[torch.Tensor], discard: Iterable[torch.Tensor]) -> None:
        self._sizes: dict[torch.UntypedStorage, int] = {}
        self._copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        for storage in {tensor.untyped_storage() for tensor in keep}:
            self._copies[storage] = torch.UntypedStorage(storage.nbytes()).copy_(storage)
        for storage in {*self._copies, *(tensor.untyped_storage() for tensor in discard)}:
            self._sizes[storage] = storage.nbytes()
            storage.resize_(0)

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """The copy of a kept tensor on the host. Any other tensor is returned as it is."""
        if (copy := self._copies.get(tensor.untyped_storage())) is None:
            return tensor
        return torch.empty(0, dtype=tensor.dtype).set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())

    def restore(self) -> None:
        for storage, size in self._sizes.items():
            storage.resize_(size)
            if storage in self._copies:
                storage.copy_(self._copies.pop(storage))
