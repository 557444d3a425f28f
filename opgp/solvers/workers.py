"""Sharing the rows of a product among the processes of `torch.distributed`."""

import torch
from torch import Tensor, distributed

from .._utils.arrays import pack


class Workers:
    """All processes, if `shared`, and otherwise this one alone."""

    def __init__(self, shared: bool) -> None:
        if shared and not distributed.is_initialized():
            raise RuntimeError(
                "Iterative(distributed=True) needs a process group: start the script with torchrun "
                "and call torch.distributed.init_process_group() first."
            )
        self.size = distributed.get_world_size() if shared else 1
        self.rank = distributed.get_rank() if shared else 0

    def share(self, count: int) -> range:
        """This process's rows."""
        each = -(-count // self.size)
        return range(count)[self.rank * each : (self.rank + 1) * each]

    def gather(self, own: Tensor, count: int) -> Tensor:
        """All `count` rows, from each process's share."""
        if self.size == 1:
            return own
        each = -(-count // self.size)
        whole = own.new_zeros(self.size * each, *own.shape[1:])
        padded = torch.cat([own, whole[: each - len(own)]])
        distributed.all_gather(list(pack(whole).chunk(self.size)), pack(padded))
        return whole[:count]

    def add(self, value: Tensor) -> Tensor:
        if self.size > 1:
            value = value.contiguous()
            distributed.all_reduce(pack(value))
        return value

    def agree(self, value: Tensor) -> Tensor:
        """The first process's value, so that rounding never sends the processes different ways."""
        if self.size > 1:
            value = value.contiguous().clone()
            distributed.broadcast(pack(value), 0)
        return value

    def require_same(self, *tensors: Tensor) -> None:
        if self.size == 1:
            return
        marks = []
        for values in (pack(tensor.detach()).flatten().double() for tensor in tensors):
            weights = 2 + torch.arange(len(values), device=values.device).double().cos()
            marks += [weights.sum(), values.abs() @ weights, values.clamp_min(0) @ weights]
        own = torch.stack(marks)
        differs = ~torch.isclose(own, self.agree(own), rtol=1e-6, atol=0, equal_nan=True).all()
        if self.add(differs.double()):
            raise ValueError(
                "Iterative(distributed=True) needs the same data and parameters in every process, "
                "but they differ. Give each all the data, and the same random seed."
            )
