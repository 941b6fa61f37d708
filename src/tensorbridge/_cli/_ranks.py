"""Which of a job's processes this is, for `tensorbridge watch`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from .._core import _stored
from ..backends import _registry

LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch")
_PLACEHOLDER = "{rank}"
# What each launcher calls the rank and the number of processes. One that starts another comes after it.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("JAX_PROCESS_ID", "JAX_NUM_PROCESSES"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Rank(NamedTuple):
    """This process's number, and how many there are."""

    number: int = 0
    processes: int = 1

    def fill(self, name: str) -> str:
        return name.replace(_PLACEHOLDER, str(self.number))

    def path(self, name: str, folder: Path) -> Path:
        """As the user wrote it, unless the program has left `folder` since."""
        return Path(self.fill(name)) if Path.cwd() == folder else folder / self.fill(name)

    def path_to_save(self, name: str | None, folder: Path) -> Path | None:
        """None if it is not this process's to save: with no {rank} in a name, they would all write one file."""
        if name is None or (self.number and _PLACEHOLDER not in name):
            return None
        return _stored.check_writable(self.path(name, folder))


def from_launcher() -> Rank | None:
    for names in _VARIABLES:
        values = [os.environ.get(name, "") for name in names]
        if all(map(str.isdecimal, values)):
            return Rank(*map(int, values))
    return None


def from_frameworks() -> Rank:
    """For a program that has joined the others by its own arguments, and has not yet left them."""
    ranks = (hooks.rank() for backend in _registry.imported() if (hooks := backend._shard_hooks()) is not None)
    return Rank(*next(filter(None, ranks), ()))
