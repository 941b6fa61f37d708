"""A torch DataLoader feeds a JAX model that is split over two processes, and its weights are saved for torch.

Usage: python examples/two_processes.py [--processes 2] [--save digits.pt]
It starts the processes itself, on this machine's CPU.
"""

import argparse
import multiprocessing
import multiprocessing.connection
import socket

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import tensorbridge as bridge

BATCH = 64  # over all the processes


def loss_of(weights, images, labels):
    hidden = jax.nn.relu(images @ weights["0.weight"].T + weights["0.bias"])
    scores = jax.nn.log_softmax(hidden @ weights["2.weight"].T + weights["2.bias"])
    return -jnp.take_along_axis(scores, labels[:, None], 1).mean()


def update(weights, images, labels):
    loss, gradients = jax.value_and_grad(loss_of)(weights, images, labels)
    return jax.tree.map(lambda weight, gradient: weight - 0.5 * gradient, weights, gradients), loss


def train(rank, count, address, path):
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, count, rank, coordinator_bind_address=address)
    mesh = Mesh(np.array(jax.devices()), ("data",))
    by_rows, replicated = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
    step = jax.jit(update, out_shardings=(by_rows, replicated))

    torch.manual_seed(0)  # so that every process has the same whole model, of which it keeps its own rows
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    weights = bridge.convert_tree(dict(model.state_dict()), "jax", device=by_rows, part="whole")

    pixels, digits = load_digits(return_X_y=True)
    data = TensorDataset(bridge.to_torch(pixels / 16, dtype="float32"), bridge.to_torch(digits))
    loader = DataLoader(data, BATCH // count, sampler=DistributedSampler(data, count, rank), drop_last=True)
    batches = bridge.prefetch(loader, "jax", device=by_rows, part="local")

    def report(number, loss):
        if rank == 0:
            print(f"step {number}: loss {loss:.6f}", flush=True)

    with bridge.deferred(report) as log:
        for epoch in range(2):
            batches.sampler.set_epoch(epoch)
            for number, (images, labels) in enumerate(batches, epoch * len(batches)):
                weights, loss = step(weights, images, labels)
                log(number, loss)

    state = bridge.gather(weights, "torch", root=0)
    if state is not None:
        torch.save(state, path)
        model.load_state_dict(torch.load(path))
        right = model(data.tensors[0]).argmax(1) == data.tensors[1]
        print(f"saved {path}, with which torch reads {right.float().mean():.0%} of the digits correctly")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2, choices=(1, 2))
    parser.add_argument("--save", default="digits.pt")
    arguments = parser.parse_args()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    count, start = arguments.processes, multiprocessing.get_context("spawn").Process
    running = [start(target=train, args=(rank, count, address, arguments.save), daemon=True) for rank in range(count)]
    for process in running:
        process.start()
    while running:
        ended = multiprocessing.connection.wait([process.sentinel for process in running])
        for process in [process for process in running if process.sentinel in ended]:
            process.join()
            running.remove(process)
            if process.exitcode:  # the others would wait for it, and end when this one does
                raise SystemExit(f"a process failed with status {process.exitcode}")


if __name__ == "__main__":
    main()
