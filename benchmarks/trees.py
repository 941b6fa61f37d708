"""Trees against jax.tree.map, and a real model's weights there and back.

It downloads distilgpt2 (350 MB) from huggingface.co.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from common import NAMES, bridge, jax, measure, table, torch
from transformers import AutoModelForCausalLM

IDIOMS = {
    ("torch", "numpy"): ["torch.Tensor.numpy", "np.asarray"],
    ("jax", "numpy"): ["np.asarray"],
    ("tensorflow", "numpy"): ["np.asarray"],
    ("torch", "jax"): ["lambda x: jnp.asarray(x.numpy())", "jax.dlpack.from_dlpack"],
    ("numpy", "jax"): ["jnp.asarray", "jax.device_put"],
}


def make_tree(source: str, leaves: int, nested: bool) -> Any:
    def leaf(n: int) -> Any:
        return (
            torch.full((16, 16), float(n)) if source == "torch" else bridge.convert(np.full((16, 16), n, "f4"), source)
        )

    if nested:
        return {f"layer{n}": {name: leaf(n) for name in "qkvo"} for n in range(leaves // 4)}
    return {f"layer{n}.weight": leaf(n) for n in range(leaves)}


def speed() -> None:
    rows = []
    for (source, target), idioms in IDIOMS.items():
        cells = []
        for nested in (False, True):
            tasks = {"ours": f"bridge.convert_tree(tree, '{target}')"} | {
                code: f"jax.tree.map({code}, tree)" for code in idioms
            }
            if target == "jax":
                tasks = {name: f"jax.block_until_ready({code})" for name, code in tasks.items()}
            timings = measure(tasks, {**NAMES, "tree": make_tree(source, 200, nested)}, repeats=15)
            mine, theirs = timings.pop("ours").seconds, min(timings.values()).seconds
            cells.append(f"{mine * 1e6:.0f} / {theirs * 1e6:.0f} = {mine / theirs:.2f}")
        rows.append([f"{source} → {target}", *cells])
    table(["200 leaves; ours / jax.tree.map, us", "One dict", "50 dicts of 4"], rows)
    trees = {leaves: make_tree("torch", leaves, True) for leaves in (1000, 10_000, 100_000)}
    timings = measure({str(n): lambda tree=tree: bridge.convert_tree(tree, "numpy") for n, tree in trees.items()})
    table(["Leaves", "us for each"], [[n, f"{timing.seconds / int(n) * 1e6:.2f}"] for n, timing in timings.items()])


def round_trip() -> None:
    model, rows = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), []
    variants = {
        "float32, as loaded": lambda: model,
        "float32, in torch's own memory": lambda: model.double().float(),
        "bfloat16": model.bfloat16,
    }
    for name, variant in variants.items():
        state = variant().state_dict()

        def there_and_back(state: Any = state) -> Any:
            return bridge.convert_tree(bridge.convert_tree(state, "jax", donate=True), "torch", writable=False)

        back = there_and_back()
        assert all(torch.equal(state[key].view(torch.uint8), back[key].view(torch.uint8)) for key in state)
        assert back["lm_head.weight"] is back["transformer.wte.weight"]
        aligned = [key for key in state if state[key].data_ptr() % 64 == 0]
        assert aligned == [key for key in state if state[key].data_ptr() == back[key].data_ptr()]
        seconds = measure({"trip": there_and_back})["trip"].seconds
        rows.append([name, f"{len(aligned)} of {len(state)}", f"{seconds * 1e3:.1f}"])
    table(["distilgpt2 to JAX and back, bit for bit", "Tensors aligned, and never copied", "ms"], rows)


if __name__ == "__main__":
    with jax.default_device(jax.devices("cpu")[0]):
        speed()
        round_trip()
