"""Each piece of advice is followed: the wait goes, and the results stay."""

import io
import pickle

import numpy as np
import pytest
from oracle import jax, jnp, needs, pending, queueing_backends, torch

import tensorbridge as bridge

ON_JAX = pytest.mark.skipif("jax" not in queueing_backends(), reason="it needs a JAX that queues on the CPU")


def follow(words, before, after, make, **options):
    """`before` waits and is advised `words`. `after` does as it says. Each takes an array and a list for results."""
    expected, found = [], []
    before(make(), [])  # so that nothing is being compiled while the array finishes
    with bridge.watch(**options) as watching:
        before(make(), expected)
    fixes = [site.fix for site in watching.report().sites if site.implicit]
    assert fixes and all(words in fix for fix in fixes), fixes
    with bridge.testing.no_sync(**options):
        after(make(), found)
    bridge.testing.assert_equal(found, expected)


def deferring(function, **options):
    def after(x, results):
        with bridge.deferred(lambda value: function(value, results), **options) as log:
            log(x)

    return after


def printing(x, results):
    print(np.float32(x) if isinstance(x, float) else x, file=(text := io.StringIO()))
    results.append(float(text.getvalue().removeprefix("tensor(").partition(")")[0]))


READS = {
    "float": ("deferred(f)", lambda x, results: results.append(float(x))),
    "format": ("deferred(f)", lambda x, results: results.append(f"{x:.2f}")),
    "asarray": ("deferred(f)", lambda x, results: results.append(np.asarray(x).tolist())),
    "print": ("deferred(print)", printing),
    "fetch": ("no fetch", lambda x, results: results.append(bridge.fetch(x, scalars=True).result())),
}


def on_device():
    """Three, as prediction sees it: computed from a parameter."""
    return torch.nn.Parameter(torch.tensor([1.0, 2.0]), requires_grad=False).sum()


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("where", [pytest.param("jax", marks=ON_JAX), pytest.param("torch", marks=needs("torch"))])
def test_a_read_is_deferred(where, name):
    words, read = READS[name]
    make = on_device if where == "torch" else lambda: pending("jax")
    follow(words, read, deferring(read), make, predict=where == "torch")


@ON_JAX
class TestJax:
    def test_a_branch(self):
        def before(x, results):
            results.append(x * 2 if x > 0 else x)

        follow("where", before, lambda x, results: results.append(jnp.where(x > 0, x * 2, x)), lambda: pending("jax"))

    def test_an_index(self):
        def before(i, results):
            results.append([5, 6, 7, 8][i])

        def after(i, results):
            results.append(jnp.array([5, 6, 7, 8])[i])

        follow("Index an array", before, after, lambda: pending("jax").astype("int32"))

    def test_a_shape(self):
        def before(x, results):
            results.append(jnp.nonzero(x)[0])

        def after(x, results):
            results.append(jnp.nonzero(x, size=1)[0])

        follow("size=", before, after, lambda: pending("jax", [0, 1]))

    def test_pickling(self):
        def save(x, results):
            pickle.dump(x, file := io.BytesIO())
            results.append(pickle.loads(file.getvalue()))
            assert isinstance(results[-1], jax.Array)

        follow('deferred(pickle.dump, to="jax")', save, deferring(save, to="jax"), lambda: pending("jax"))

    @needs("torch")
    def test_another_framework(self):
        def use(x, results):
            results.append(torch.from_dlpack(x) + 1)

        follow("to=that_framework", use, deferring(use, to="torch"), lambda: pending("jax"))

    @needs("tqdm")
    def test_a_library_that_reads(self):
        from tqdm import tqdm

        def show(x, results):
            (bar := tqdm(disable=True)).set_postfix(loss=x, refresh=False)
            results.append(float(bar.postfix.removeprefix("loss=")))

        follow("this call through tensorbridge.deferred", show, deferring(show), lambda: pending("jax"))


def scores():
    return torch.nn.Parameter(torch.tensor([1.0, -2.0, 4.0]), requires_grad=False) * 1


@needs("torch")
class TestTorch:
    def follow(self, words, before, after, make=scores):
        def keeping(function):
            return lambda x, results: results.append(function(x))

        follow(words, keeping(before), keeping(after), make, predict=True)

    def test_a_running_total(self):
        self.follow("add the arrays", lambda x: sum(each.item() for each in x), sum)

    def test_many_small_reads(self):
        def before(x, results):
            results.extend((x * n).tolist() for n in range(20))

        def after(x, results):
            with bridge.deferred(lambda rows: results.extend(rows.tolist())) as log:
                log(torch.stack([x * n for n in range(20)]))

        follow("stack or fetch them in one call", before, after, scores, predict=True)

    def test_a_mask(self):
        self.follow("where(mask, x, 0)", lambda x: x[x > 0].sum(), lambda x: torch.where(x > 0, x, 0).sum())

    def test_a_stated_size(self):
        def one_hot(**size):
            return lambda x: torch.nn.functional.one_hot(x.argsort(), **size)

        self.follow("num_classes=", one_hot(), one_hot(num_classes=3))

    def test_an_upload(self):
        def adding(**options):
            return lambda x, device="cpu": x + torch.ones(3).to(device, **options)

        self.follow("non_blocking=True", adding(), adding(non_blocking=True))

    def test_a_status(self):
        self.follow("_ex form", lambda x: torch.linalg.inv(x.diag()), lambda x: torch.linalg.inv_ex(x.diag())[0])

    def test_a_distribution(self):
        def entropy(**options):
            return lambda x: torch.distributions.Categorical(logits=x, **options).log_prob(x.argmax())

        # Not left to the default, which torch.compile turns off for the whole process.
        self.follow("validate_args=False", entropy(validate_args=True), entropy(validate_args=False))

    def test_an_index_with_no_axes(self):
        self.follow("x[i.reshape(1)]", lambda x: x[x.argmax()], lambda x: x[x.argmax().reshape(1)][0])

    def test_a_checkpoint(self):
        def save(state, results):
            torch.save(state, file := io.BytesIO())
            results.append(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

        def make():
            torch.manual_seed(0)
            return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).state_dict()

        follow('deferred(torch.save, to="torch")', save, deferring(save, to="torch"), make, predict=True)

    def test_a_loss_scaler(self):
        def train(**options):
            def step(weights):
                scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD([weights], 0.5, **options)
                scaler.scale(weights.square().sum()).backward()
                scaler.step(optimizer)
                return weights.detach()

            return step

        self.follow("fused=True", train(), train(fused=True), lambda: torch.nn.Parameter(torch.ones(2) * 3))

    @pytest.mark.parametrize("form", ["statement", "expression", "argument", "early return"])
    def test_the_cpu_branch(self, form):
        device, use_cuda = torch.device("cpu"), False

        def statement(x):
            if device.type == "cuda":
                batch = torch.ones(3).pin_memory().to(device, non_blocking=True)
            else:
                batch = torch.ones(3).to(device)
            return x + batch

        def early_return(x):
            if x.is_cuda:
                return x + torch.ones(3).to(device, non_blocking=True)
            return x + torch.ones(3).to(device)

        before = {
            "statement": statement,
            "early return": early_return,
            "expression": lambda x: x + (x if use_cuda else torch.ones(3).to(device)),
            "argument": lambda x: x + torch.ones(3).to(device, non_blocking=use_cuda),
        }[form]
        words = "ran as on a CPU, so a GPU may not wait here. For both, write x.to(device, non_blocking=True)"
        self.follow(words, before, lambda x: x + torch.ones(3).to(device, non_blocking=True))

    def test_a_line_that_no_such_test_governs_gets_no_warning(self):
        with bridge.watch(predict=True) as watching:
            x = scores()
            if x.is_cuda:
                x = x.half()
            x.sum().item()
        report = watching.report()
        assert "CPU" not in report.sites[0].fix and "took the branch for a CPU" in str(report)

    def test_a_program_that_asks_for_cuda(self):
        if torch.cuda.is_available():
            pytest.skip("there is a GPU")
        with pytest.raises((AssertionError, RuntimeError)), bridge.watch(predict=True) as watching:
            torch.cuda.current_device()
        assert "write .to(device)" in str(watching.report())


@needs("jax")
def test_copies():
    def copying(**options):
        return bridge.to_jax(bridge.empty((4,), "float32"), **options)

    array = jnp.ones(4).block_until_ready()
    with bridge.watch() as watching:
        copying(), array.tolist()
    fixes = {site.op: site.fix for site in watching.report().sites}
    assert "donate=True" in fixes["to_jax"] and "to_numpy(x)" in fixes["tolist"]
    with bridge.testing.no_copy():
        copying(donate=True), bridge.to_numpy(array)
