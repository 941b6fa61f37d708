"""A plug-in that queues work and differentiates, written with public names only, passes the checks that torch does."""

import threading
import types
import warnings

import numpy as np
import pytest
from oracle import have, torch

import tensorbridge as bridge
from tensorbridge.backends import ArrayInfo, Autodiff, Backend, Capabilities


class Queue:
    """Work that runs only when the test lets it, or when somebody waits for it."""

    def __init__(self):
        self.work, self.lock, self.waiters = [], threading.RLock(), []

    def run(self):
        with self.lock:
            while self.work:
                self.work.pop(0)()

    def wait(self):
        with self.lock:
            if self.work:
                self.waiters.append(threading.current_thread())
            self.run()


QUEUE = Queue()


class Slate:
    """An array whose `pull` takes a cotangent back to the leaves that it came from."""

    def __init__(self, cells, pull=None):
        self.cells, self.pull, self.shape, self.dtype, self.grad = cells, pull, cells.shape, cells.dtype, None

    def __getitem__(self, index):
        return type(self)(self.cells[index])


class BareSlate(Slate):
    pass


class Slates(Backend):
    """It has no autodiff of its own to offer, and no `transform`."""

    name, kind = "bare slate", BareSlate

    def owns(self, x):
        return type(x) is self.kind

    def capabilities(self):
        return Capabilities(self.name, constant=True)

    def describe(self, x):
        return ArrayInfo.of_view(
            self.name, x.cells, access="autograd" if x.pull else "writable", ready=self.is_ready(x)
        )

    def export(self, x):
        return x.cells

    def adopt(self, view, device):
        return self.kind(view)

    def is_ready(self, x):
        return not QUEUE.work

    def wait(self, x):
        QUEUE.wait()


class SlateAutodiff(Autodiff):
    def is_wrapped(self, x):
        return x.pull is not None

    def stop_gradient(self, x):
        return Slate(x.cells)

    def stack(self, arrays):
        def pull(cotangent):
            for x, row in zip(arrays, cotangent, strict=True):
                x.pull(row)

        return Slate(np.stack([x.cells for x in arrays]), pull)

    def attach(self, operation, arrays):
        wrt, plain = [x.pull is not None for x in arrays], [Slate(x.cells) for x in arrays]
        recorded = operation.recorded(wrt)
        (result,) = recorded(plain)

        def pull(cotangent):
            gradients = recorded.vjp(wrt, [True])([*plain, Slate(cotangent)])
            for x, gradient in zip([x for x in arrays if x.pull], gradients, strict=True):
                x.pull(gradient.cells)

        return [Slate(result.cells, pull)]


class FullSlates(Slates):
    name, kind = "slate", Slate

    def transform(self, x, dtype, order, device):
        out = Slate(np.zeros(x.shape, dtype), x.pull)
        QUEUE.work.append(lambda: np.copyto(out.cells, x.cells, casting="unsafe"))
        return out

    def autodiff(self):
        return SlateAutodiff()


bridge.register_backend(Slates())
bridge.register_backend(FullSlates())


def slate_leaf(values, kind=Slate):
    x = kind(np.array(values, np.float32))
    x.pull = lambda cotangent: setattr(x, "grad", cotangent + (0 if x.grad is None else x.grad))
    return x


FRAMEWORKS = {
    "slate": types.SimpleNamespace(
        leaf=slate_leaf, follows=lambda y: y.pull is not None, backward=lambda y: y.pull(np.ones(y.shape, y.dtype))
    ),
    "bare slate": types.SimpleNamespace(
        leaf=lambda values: slate_leaf(values, BareSlate), follows=lambda y: bool(y.pull)
    ),
}
if have("torch"):
    FRAMEWORKS["torch"] = types.SimpleNamespace(
        leaf=lambda values: torch.tensor(values, requires_grad=True),
        follows=lambda y: y.requires_grad,
        backward=lambda y: y.sum().backward(),
    )
WITH_AUTODIFF = [name for name in FRAMEWORKS if name != "bare slate"]


@pytest.fixture(autouse=True)
def idle_queue():
    yield
    QUEUE.run()
    QUEUE.waiters.clear()


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_gradient_is_never_cut_in_silence(name):
    framework, square = FRAMEWORKS[name], bridge.accepts("numpy")(np.square)
    with pytest.raises(bridge.GradientError):
        y = square(framework.leaf([1.0, 2.0]))
        FRAMEWORKS[name.removeprefix("bare ")].backward(y)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_detach_stops_it(name):
    framework = FRAMEWORKS[name]
    y = bridge.accepts("numpy", detach=True)(np.square)(framework.leaf([1.0, 2.0]))
    assert bridge.backend_of(y) == name and not framework.follows(y) and bridge.to_numpy(y).tolist() == [1, 4]


@pytest.mark.parametrize("name", WITH_AUTODIFF)
def test_a_rule_carries_it(name):
    framework = FRAMEWORKS[name]
    x = framework.leaf([1.0, 2.0])
    framework.backward(bridge.accepts("numpy", vjp=lambda g, y, x: (2 * x * g,))(lambda x: x * x)(x))
    assert np.asarray(x.grad).tolist() == [2, 4]


@pytest.mark.parametrize("name", WITH_AUTODIFF)
def test_a_list_keeps_it_within_the_framework(name):
    framework = FRAMEWORKS[name]
    x = framework.leaf([1.0, 2.0])
    framework.backward(bridge.convert([x, x], name))
    assert np.asarray(x.grad).tolist() == [2, 2]


def test_the_conformance_suite_notices_a_gradient_that_is_lost(monkeypatch):
    class Forgetful(SlateAutodiff):
        def vjp(self, function, primals):
            leaf = slate_leaf(primals[0].cells)
            (y,), extras = function([leaf])

            def pullback(cotangents):
                if y.pull:
                    y.pull(cotangents[0].cells)
                return [Slate(np.zeros_like(leaf.cells) if leaf.grad is None else leaf.grad)]

            return [y], pullback, extras

    monkeypatch.setattr(FullSlates, "autodiff", lambda self: Forgetful())
    with pytest.raises(AssertionError, match="vjp does not follow"):  # a Slate's indexing drops its gradient
        bridge.testing.check_backend("slate")
    Forgetful.isolate = lambda self, x: Slate(x.cells.copy(), x.pull)
    bridge.testing.check_backend("slate")


def test_a_list_that_cannot_keep_it_is_refused():
    x = slate_leaf([1.0], BareSlate)
    with pytest.raises(bridge.GradientError, match="Stack the arrays"):
        bridge.convert([x, x], "bare slate")


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_what_leaves_the_framework_is_its_protected_values(name):
    x = FRAMEWORKS[name].leaf([1.0, 2.0])
    assert not bridge.to_numpy(x).flags.writeable
    assert bridge.to_numpy([x, x]).tolist() == [[1, 2], [1, 2]]
    with pytest.raises(bridge.UnsupportedArrayError, match="autograd"), bridge.borrow(x, "numpy"):
        pass


def unfinished(kind):
    x = kind(np.zeros(2, np.float32))
    QUEUE.work.append(lambda: x.cells.fill(3))
    return x


@pytest.mark.parametrize("kind", [Slate, BareSlate])
def test_the_policy_applies_to_a_wait(kind):
    x = unfinished(kind)
    with pytest.raises(bridge.HostSyncError):
        bridge.convert_tree([x], "numpy", sync="raise")
    assert not QUEUE.waiters
    with pytest.warns(bridge.HostSyncWarning):
        assert bridge.to_numpy(x).tolist() == [3, 3]


def test_fetch_takes_the_values_of_its_call_without_waiting():
    x = unfinished(Slate)
    with QUEUE.lock, bridge.policy(sync="raise"):
        future = bridge.fetch({"x": x})
        QUEUE.work.append(lambda: x.cells.fill(4))
    assert future.result(10)["x"].tolist() == [3, 3] and x.cells.tolist() == [4, 4]
    assert threading.current_thread() not in QUEUE.waiters


@pytest.mark.parametrize(
    "call",
    [lambda x: bridge.fetch(x).result(10), lambda x: bridge.convert(x, "bare slate", copy=True).cells],
    ids=["fetch", "copy"],
)
def test_a_copy_that_cannot_be_queued_is_a_wait(call):
    x = unfinished(BareSlate)
    with bridge.policy(sync="raise"), pytest.raises(bridge.HostSyncError, match="no `transform`"):
        call(x)
    assert not QUEUE.waiters
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert call(x).tolist() == [3, 3]
    assert [each.category for each in caught] == [bridge.HostSyncWarning]
