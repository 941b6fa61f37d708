"""Joins this process to the others. JAX numbers them in the opposite order to torch."""

import datetime
import os

import jax
import torch.distributed as dist
from torch.distributed.tensor import DTensor

RANK, COUNT, DEVICES = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "DEVICES"))
PATIENCE = datetime.timedelta(seconds=300)
_ADDRESS = f"127.0.0.1:{os.environ['PORT']}"

jax.config.update("jax_num_cpu_devices", DEVICES)
jax.distributed.initialize(
    _ADDRESS, COUNT, COUNT - 1 - RANK, coordinator_bind_address=_ADDRESS, cluster_detection_method="deactivate"
)
DEVICES_BY_RANK = [jax.local_devices(COUNT - 1 - rank) for rank in range(COUNT)]
dist.init_process_group("gloo", f"file://{os.environ['STORE']}", rank=RANK, world_size=COUNT, timeout=PATIENCE)
_TURNS = dist.new_group(timeout=PATIENCE)  # of its own, so that no stray collective can pair with it


def finished(result):
    """A collective that has only been started would otherwise be met in the next process's turn."""
    for x in jax.tree.leaves(result):
        if isinstance(x, jax.Array):
            x.block_until_ready()
        elif isinstance(x, DTensor):
            x.to_local().clone()
    return result


def alone(call, *args, **kwargs):
    """Call it on each process in turn while the others wait, so that it fails if it communicates."""
    for rank in range(COUNT):
        try:
            if rank == RANK:
                result = finished(call(*args, **kwargs))
        except Exception as error:
            result = error
        dist.barrier(_TURNS)
    if isinstance(result, Exception):
        raise result
    return result
