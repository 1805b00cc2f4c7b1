"""The processes that torchrun started, and how they keep in step. A process by itself is a team of one."""

import atexit
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
from torch import distributed

from divnorm.errors import RunError, described
from divnorm.store.launcher import is_one_of_several

_Result = TypeVar("_Result")
_PATIENCE = timedelta(days=7)  # for a leader that works alone. One that dies is noticed at once.


class Ranks:
    """Rank 0 leads. Every rank must call the same methods in the same order."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.in_step = True
        """False while the others may be waiting for something that this rank will never send."""
        self.has_helpers = False
        """Whether the others are waiting for this leader's `order`."""
        if size > 1:
            self._words = distributed.new_group(backend="gloo", timeout=_PATIENCE)
            self._numbers = distributed.new_group(backend="gloo")

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, own: _Result) -> list[_Result]:
        found = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(found, own, self._words)
        return found

    def total(self, own: Sequence[float]) -> list[float]:
        numbers = torch.tensor(own, dtype=torch.float64, device="cpu")
        distributed.all_reduce(numbers, group=self._numbers)
        return numbers.tolist()

    def agree(self, error: Exception | None) -> None:
        """If any rank has an error, raise on all of them."""
        causes = self.gather(None if error is None else described(error))
        for rank, cause in enumerate(causes):
            if cause is not None:
                self.in_step = True
                raise RunError(f"On rank {rank}: {cause}") if error is None else error

    def from_leader(self, work: Callable[[], _Result]) -> _Result:
        """The leader alone does the work, and all get its result or its error."""
        result: Any = None
        error = None
        try:
            result = work() if self.leads else None
        except Exception as caught:
            error = caught
        self.agree(error)
        return self._broadcast(result)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block that every rank runs. Only its end, or an error that they `agree` on, leaves them in step."""
        if not self.in_step and self.size > 1:
            raise RunError("An earlier error left the processes out of step. Start torchrun again.")
        self.in_step = False
        yield
        self.in_step = True

    def lead(self, work: Callable[[], _Result]) -> _Result | None:
        """The leader does the work. The others carry out its `order`s until it is done, and get None."""
        if self.size == 1 or self.has_helpers:
            return work()
        if not self.leads:
            self._help()
            return self.agree(None)  # type: ignore[func-returns-value]
        self.has_helpers = True
        result, error = None, None
        try:
            result = work()
        except Exception as caught:
            error = caught
        finally:
            self.has_helpers = False
        if self.in_step:
            self._broadcast(None)
            self.agree(error)
        elif error is not None:
            raise error
        return result

    def order(self, work: Callable[[], object]) -> None:
        """Have the helpers call this, which must be picklable."""
        self._broadcast(work)

    def own_device(self, device: torch.device) -> torch.device:
        """This rank's GPU in place of any GPU. It becomes the current one."""
        if self.size == 1 or device.type != "cuda":
            return device
        index = int(os.environ.get("LOCAL_RANK", device.index or 0)) % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return torch.device("cuda", index)

    def group_for(self, device: torch.device) -> Any:
        """The process group that carries gradients."""
        return self._between_gpus if device.type == "cuda" else self._numbers

    @cached_property
    def _between_gpus(self) -> Any:
        """NCCL, unless two ranks share a GPU, which it refuses."""
        gpus = self.gather(str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid))
        is_possible = distributed.is_nccl_available() and len(set(gpus)) == self.size
        return distributed.new_group(backend="nccl") if is_possible else self._numbers

    def _help(self) -> None:
        while work := self._broadcast(None):
            try:
                work()
            except Exception:
                if not self.in_step:  # otherwise the leader has the error too, and decides what follows
                    raise

    def _broadcast(self, value: Any) -> Any:
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, 0, self._words)
        return box[0]


def current_ranks() -> Ranks:
    """The processes of torchrun, or of a process group that the program has made itself."""
    if not distributed.is_available():
        return Ranks()
    if is_one_of_several() and not distributed.is_initialized():
        store, rank, size = next(distributed.rendezvous("env://"))  # type: ignore[attr-defined]
        distributed.init_process_group("gloo", store=_unused_part(store, rank, size), rank=rank, world_size=size)
        atexit.register(_disband)
    return _team_of(distributed.group.WORLD) if distributed.is_initialized() else Ranks()


def _unused_part(store: Any, rank: int, size: int) -> Any:
    """Torchrun's store outlives a restart, and in it the addresses of dead ranks. So agree on a new prefix.

    Each rank asks under a new name of its own, since any fixed key may hold an old answer.
    """
    name = f"divnorm/{uuid.uuid4().hex}"
    if rank:
        store.set(f"divnorm/asking/{rank}", name)
        name = store.get(name).decode()
        store.add(f"{name}/joined", 1)
    while rank == 0 and store.add(f"{name}/joined", 0) < size - 1:
        for other in range(1, size):
            store.set(store.get(f"divnorm/asking/{other}").decode(), name)
        time.sleep(0.02)
    return distributed.PrefixStore(name, store)  # type: ignore[attr-defined]


@cache
def _team_of(world: Any) -> Ranks:
    return Ranks(world.rank(), world.size())


def _disband() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
    _team_of.cache_clear()
