"""Waits on autograd's own thread, where torch runs the backward pass of a device."""

import queue
import threading

import gpu
import numpy as np
import pytest
from oracle import ROOT, torch

import tensorbridge as bridge


def backward(hook):
    """Without a kernel, so that it runs on the stand-in."""
    gpu.require("torch")
    weight, gradient = (gpu.upload("torch", np.ones(1, "float32")) for _ in range(2))
    weight.requires_grad_().register_hook(hook)
    torch.autograd.grad(weight.view(1), weight, gradient)


def reading(gradient):
    assert threading.current_thread() is not threading.main_thread()
    gradient.item()


def test_a_wait_in_a_hook_fails_the_check():
    with pytest.raises(AssertionError, match=r"gradient\.item\(\)"), bridge.testing.no_sync():
        backward(reading)


def test_unless_it_is_meant_or_the_baseline_is_too_old_to_list_it():
    with bridge.testing.no_sync(), bridge.policy(sync="allow"):
        backward(reading)
    with bridge.watch() as watching, bridge.testing.no_sync(baseline=ROOT / "tests/data/watch-v2.json"):
        with bridge.policy(sync="allow"):
            backward(reading)
        backward(reading)
    assert watching.report().implicit_syncs


def test_another_thread_that_reads_meanwhile_stays_in_the_background():
    def hand_over(gradient):
        done = queue.Queue()
        threading.Thread(target=lambda: done.put(gradient.item())).start()
        done.get()

    with bridge.watch() as watching:
        backward(hand_over)
    assert [site.background for site in watching.report().sites if site.op == "item"] == [True]
