"""Q-learning across two frameworks: JAX runs the environment and acts, and torch learns from a replay buffer.

The agent walks along a corridor, and is rewarded for reaching its right end.
"""

import jax
import jax.numpy as jnp
import torch

import tensorbridge as bridge

LENGTH, WALKERS, CAPACITY, STEPS, DISCOUNT = 6, 16, 512, 600, 0.9


@jax.jit
def act_and_step(weights, places, key):
    """One move of every walker, by the policy or at random. Gives the new places and the transitions."""
    explore, choice = jax.random.split(key)
    seen = jax.nn.one_hot(places, LENGTH, dtype=jnp.uint8)
    greedy = (seen @ weights["weight"].T + weights["bias"]).argmax(1)
    action = jnp.where(
        jax.random.bernoulli(explore, 0.9, (WALKERS,)), jax.random.randint(choice, (WALKERS,), 0, 2), greedy
    )
    reached = jnp.clip(places + 2 * action - 1, 0, LENGTH - 1)
    done = reached == LENGTH - 1
    transitions = {
        "seen": seen,
        "action": action,
        "done": done,
        "next": jax.nn.one_hot(reached, LENGTH, dtype=jnp.uint8),
    }
    return jnp.where(done, 0, reached), transitions


def learn(policy, optimizer, batch):
    with torch.no_grad():
        target = torch.where(batch["done"], 1.0, DISCOUNT * policy(batch["next"]).amax(1))
    value = policy(batch["seen"]).gather(1, batch["action"][:, None])[:, 0]
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(value, target).backward()
    optimizer.step()


def store(replay, transitions, rows):
    """JAX's bytes and 32-bit integers become the buffer's floats and 64-bit ones. Waiting for them is meant."""
    bridge.copy_into(replay, transitions, index=rows, sync="allow")


def send_weights(policy, weights):
    """Each goes to the framework and the device of the one that it replaces."""
    return bridge.convert_tree(policy.state_dict(), weights)


def train(store=store, send_weights=send_weights):
    torch.manual_seed(0)
    policy = torch.nn.Linear(LENGTH, 2)
    optimizer = torch.optim.SGD(policy.parameters(), 0.5)
    replay = {
        "seen": torch.zeros(CAPACITY, LENGTH),
        "action": torch.zeros(CAPACITY, dtype=torch.int64),
        "done": torch.zeros(CAPACITY, dtype=torch.bool),
        "next": torch.zeros(CAPACITY, LENGTH),
    }
    weights, places = {"weight": jnp.zeros((2, LENGTH)), "bias": jnp.zeros(2)}, jnp.zeros(WALKERS, jnp.int32)
    for step, key in enumerate(jax.random.split(jax.random.key(0), STEPS)):
        places, transitions = act_and_step(weights, places, key)
        start = step * WALKERS % CAPACITY
        store(replay, transitions, slice(start, start + WALKERS))
        rows = torch.randint(min((step + 1) * WALKERS, CAPACITY), (64,))
        learn(policy, optimizer, {name: column[rows] for name, column in replay.items()})
        if step % 10 == 0:
            weights = send_weights(policy, weights)
    return policy(torch.eye(LENGTH)[:-1]).detach()


if __name__ == "__main__":
    values = train()
    print("The value of stepping right, from each place:", [round(each, 2) for each in values[:, 1].tolist()])
    print("The policy", "walks straight to the reward." if values.argmax(1).all() else "has not learned the way.")
