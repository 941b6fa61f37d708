"""A prefetched loader stands in for the loader. The same program on the loader itself is the oracle."""

import copy
import inspect
import itertools
import os
import pickle
import sqlite3
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import among, jax, needs, run_python, torch, x64

import tensorbridge as bridge
from tensorbridge import testing

pytestmark = pytest.mark.filterwarnings("ignore:os.fork", "ignore:.*is multi-threaded")


def ahead(source, depth=2):
    return bridge.prefetch(source, "numpy", depth=depth)


def assert_transparent(program, make_source, wrap=ahead):
    assert program(wrap(make_source())) == program(make_source())


def values(batches):
    return [batch.tolist() for batch in batches]


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    yield
    assert [thread for thread in threading.enumerate() if thread.name == "tensorbridge-prefetch"] == []


class Resumable:
    """Shuffles by epoch, and can start from a saved position. Its state is a live object, as some loaders' is."""

    def __init__(self, count=6):
        self.count, self.state, self.resumes, self.finished = count, {"epoch": 0, "taken": 0}, False, 0

    def __len__(self):
        return self.count

    def __iter__(self):
        self.state["taken"] *= self.resumes
        self.resumes = False
        return self.batches(np.random.default_rng(self.state["epoch"]).permutation(self.count)[self.state["taken"] :])

    def batches(self, order):
        for n in order:
            self.state["taken"] += 1
            yield np.array([n])
        self.finished += 1

    def set_epoch(self, epoch):
        self.state["epoch"] = epoch

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state, self.resumes = dict(state), True


class Counter:
    """An endless iterator with a state, in the style of Grain's."""

    def __init__(self):
        self.n = 0

    def __iter__(self):
        """Do nothing."""
        return self

    def __next__(self):
        self.n += 1
        return np.array([self.n])

    def get_state(self):
        return self.n

    def set_state(self, n):
        self.n = n


class Restarting(Counter):
    """Its own iterator too, but each loop starts again, and so does a call after the end."""

    def __iter__(self):
        self.n = 0
        return self

    def __next__(self):
        if self.n == 4:
            self.n = 0
            raise StopIteration
        return super().__next__()


class TestAttributes:
    def test_they_are_read_written_and_listed(self):
        loader = Resumable()
        batches = ahead(loader)
        batches.count, batches.note = 3, "a"
        assert (len(batches), len(list(batches)), loader.note) == (3, 3, "a") and batches.state is loader.state
        del batches.note
        assert "set_epoch" in dir(batches) and not hasattr(loader, "note") and not hasattr(batches, "note")

    def test_a_static_check_sees_the_state_methods_of_a_loader_that_has_them(self):
        for name in ("state_dict", "load_state_dict"):
            assert callable(inspect.getattr_static(ahead(Resumable()), name)) and not hasattr(ahead([]), name)

    def test_nothing_reads_the_source_round_the_conversion(self):
        assert not hasattr(ahead(np.ones((2, 2))), "__array__")
        with pytest.raises(AttributeError, match=r"Use next\(batches\)"):
            ahead(n for n in range(2)).send(None)

    @needs("torch")
    def test_a_samplers_epoch(self):
        def make():
            sampler = torch.utils.data.DistributedSampler(range(16), num_replicas=2, rank=1)
            return torch.utils.data.DataLoader(range(16), batch_size=2, sampler=sampler)

        def program(loader):
            return [(loader.sampler.set_epoch(n), values(loader), len(loader.dataset)) for n in range(3)]

        assert_transparent(program, make)


class TestState:
    @given(st.integers(1, 4), st.lists(st.tuples(st.integers(0, 7), st.booleans()), max_size=4))
    def test_it_is_that_of_the_last_batch_taken(self, depth, epochs):
        def program(loader):
            log = []
            for epoch, (steps, resumes) in enumerate(epochs):
                loader.set_epoch(epoch)
                for batch in itertools.islice(loader, steps):
                    log.append((batch.tolist(), dict(loader.state_dict())))
                log.append((dict(loader.state_dict()), loader.finished))
                if resumes:
                    loader.load_state_dict(loader.state_dict())
                    log.append(values(loader))
            return log

        assert_transparent(program, Resumable, lambda loader: ahead(loader, depth))

    def test_an_iterator_is_wound_back(self):
        def program(batches):
            first, state = values(itertools.islice(batches, 3)), batches.get_state()
            second = values(itertools.islice(batches, 2))
            batches.set_state(state)
            return first, state, second, values(itertools.islice(batches, 3))

        assert_transparent(program, Counter)

    def test_a_failure_to_save_is_raised_only_to_whoever_asks(self):
        class Unsaveable(Resumable):
            def state_dict(self):
                raise NotImplementedError("no state here")

        batches = ahead(Unsaveable())
        for _ in batches:
            with pytest.raises(NotImplementedError, match="no state here"):
                batches.state_dict()

    def test_what_cannot_be_known_is_refused(self):
        batches = ahead(Resumable())
        older, newer = iter(batches), iter(batches)
        next(newer)
        with pytest.raises(bridge.InvalidArgumentError, match="without arguments"):
            batches.state_dict(full=True)
        next(older)
        with pytest.raises(bridge.InvalidArgumentError, match="one loop at a time"):
            batches.state_dict()
        batches.load_state_dict({"epoch": 0, "taken": 5})
        with pytest.raises(bridge.InvalidArgumentError, match="Load the state first"):
            next(newer)
        assert len(list(batches)) == 1

    @needs("torch")
    @pytest.mark.parametrize("size", [8, 9])
    @pytest.mark.parametrize("short", [0, 1])
    def test_a_loop_that_stops_short_leaves_the_samplers_generator_alone(self, size, short):
        def make():
            return torch.utils.data.DataLoader(range(size), 2, shuffle=True, generator=torch.Generator().manual_seed(0))

        assert_transparent(lambda x: [values(itertools.islice(x, len(x) - short)) for _ in range(3)], make)

    @needs("torch")
    def test_seeds_are_drawn_when_the_loader_would_draw_them(self):
        def program(loader):
            torch.manual_seed(0)
            batches = iter(loader)
            time.sleep(0.02)  # for a thread that would start too early
            return torch.rand(1).item(), values(batches)

        assert_transparent(program, lambda: torch.utils.data.DataLoader(range(8), 2, shuffle=True))


class TestOneThread:
    @pytest.mark.parametrize("kind", ["generator", "kept generator", "map", "loader"])
    def test_opens_advances_and_closes_the_source(self, kind):
        idents = []

        def rows():
            try:
                while True:
                    idents.append(threading.get_ident())
                    yield 0
            finally:
                idents.append(threading.get_ident())
                idents.append("closed")

        class Loader:
            def __iter__(self):
                idents.append(threading.get_ident())
                return rows()

        kept = rows()
        make = {"generator": rows, "kept generator": lambda: kept, "map": lambda: map(abs, rows()), "loader": Loader}
        for _ in bridge.prefetch(make[kind](), "numpy"):
            break
        assert idents.pop() == "closed" and len(set(idents)) == 1 and threading.get_ident() not in idents

    def test_so_a_loader_can_hold_a_database_cursor(self):
        class Table:
            def __iter__(self):
                return sqlite3.connect(":memory:").execute("select 1 union select 2")

        assert_transparent(list, Table)

    @needs("torch")
    def test_so_leaving_a_generator_inside_autocast_does_not_change_training(self):
        def features():
            with torch.autocast("cpu"):
                yield from itertools.repeat(torch.ones(2, 4))

        def train():
            torch.manual_seed(0)
            model = torch.nn.Linear(4, 1)
            optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
            for _ in range(4):
                with torch.autocast("cpu"):
                    losses.append(model(torch.ones(2, 4)).float().square().mean())
                optimizer.zero_grad()
                losses[-1].backward()
                optimizer.step()
            return [loss.item() for loss in losses]

        expected = train()
        for _ in bridge.prefetch(features(), "torch"):
            break
        assert train() == expected and len(set(expected)) > 1


class TestLoops:
    @pytest.mark.parametrize("make", [lambda: (np.array([n]) for n in range(9)), lambda: iter(np.eye(9)), Counter])
    def test_an_iterator_goes_on_where_the_last_loop_stopped(self, make):
        assert_transparent(lambda x: [values([next(x), *itertools.islice(x, 2)]) for _ in range(3)], make)

    def test_a_generator_that_was_closed_is_refused_and_one_that_ended_is_empty(self):
        unfinished, finished = (n for n in range(9)), (n for n in range(2))
        assert (next(ahead(unfinished)), list(ahead(finished)), list(ahead(finished))) == (0, [0, 1], [])
        with pytest.raises(bridge.InvalidArgumentError, match="keep its result"):
            ahead(unfinished)

    def test_a_loader_that_restarts_its_one_iterator(self):
        def program(loader):
            kept = iter(loader)
            log = [next(kept).tolist(), values(itertools.islice(loader, 1)), next(kept).tolist(), values(loader)]
            return log, values(loader)

        assert_transparent(program, Restarting)

    @needs("torch")
    @pytest.mark.parametrize("persistent", [False, True])
    def test_an_epoch_beside_a_kept_iterator(self, persistent):
        def program(loader):
            torch.manual_seed(0)
            kept = iter(loader)
            return next(kept).tolist(), values(loader), values(kept), values(loader)

        options = {"shuffle": True, "num_workers": 1, "persistent_workers": persistent}
        assert_transparent(program, lambda: torch.utils.data.DataLoader(range(8), 2, **options))

    def test_two_loops_do_not_run_the_loader_at_once(self):
        class OneBuffer:
            buffer = np.zeros(1)

            def __iter__(self):
                for n in range(10):
                    self.buffer[0] = n
                    time.sleep(0.001)
                    yield self.buffer

        batches = ahead(OneBuffer())
        pairs = zip(batches, itertools.islice(batches, 3, None), strict=False)
        assert [(a[0], b[0]) for a, b in pairs] == [(n, n + 3) for n in range(7)]

    def test_a_loop_can_skip_a_batch_that_fails(self):
        def program(batches):
            log = []
            for _ in range(5):
                try:
                    log.append(next(batches, "end"))
                except ZeroDivisionError:
                    log.append("failed")
            return log

        assert_transparent(program, lambda: map(lambda n: 1 / n, [1, 0, 2, 0]))  # noqa: C417

    def test_an_error_in_opening_is_raised_by_iter(self):
        class Missing:
            def __iter__(self):
                raise FileNotFoundError("no such shard")

        with pytest.raises(FileNotFoundError, match="no such shard"):
            iter(ahead(Missing()))


class Rewindable:
    """Its own iterator. It stays at its end until it is reset, or with `rewinds`, starts again by itself."""

    def __init__(self, rewinds=False):
        self.n, self.rewinds = 0, rewinds

    def __iter__(self):
        return self

    def __next__(self):
        if self.n >= 4:
            self.n *= not self.rewinds
            raise StopIteration
        self.n += 1
        return np.array([self.n])

    def reset(self):
        self.n = 0

    def skip(self):
        self.n += 1

    def state_dict(self):
        return {"n": self.n}

    def load_state_dict(self, state):
        self.n = state["n"]


class TestIteratorsThatRestart:
    @given(
        st.booleans(), st.integers(1, 5), st.lists(st.sampled_from(["next", "next", "all", "reset", "save", "load"]))
    )
    def test_any_program(self, rewinds, depth, steps):
        def program(batches):
            log, saved = [], [{"n": 1}]
            actions = {
                "next": lambda: values(itertools.islice(batches, 1)),
                "all": lambda: values(batches),
                "reset": batches.reset,
                "save": lambda: saved.append(batches.state_dict()),
                "load": lambda: batches.load_state_dict(saved[-1]),
            }
            log += [actions[step]() for step in steps]
            return log, saved, values(batches), values(batches)

        assert_transparent(program, lambda: Rewindable(rewinds), lambda source: ahead(source, depth))

    def test_what_might_move_it_is_refused_only_while_batches_are_ahead(self):
        batches = ahead(Rewindable())
        skip = batches.skip
        skip()
        assert next(batches) == 2
        for change in (skip, lambda: setattr(batches, "n", 0)):
            with pytest.raises(bridge.InvalidArgumentError, match="ahead of the loop"):
                change()
        assert values(batches) == [[3], [4]]
        batches.n = 3
        assert values(batches) == [[4]]

    def test_a_loop_has_the_state_of_the_loaders_iterator(self):
        class Loader:
            def __iter__(self):
                return Rewindable()

        def program(loader):
            loop = iter(loader)
            return loop.state_dict(), [loop.state_dict() for _ in loop], loop.state_dict()

        assert_transparent(program, Loader)
        assert not hasattr(iter(ahead([])), "state_dict")


@needs("torch")
class TestSettingsThatChange:
    def stream(self):
        weights = torch.ones(1, requires_grad=True)
        return bridge.prefetch((weights * n for n in range(8)), "torch")

    @pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
    @pytest.mark.parametrize("before", [0, 1, 3])
    def test_one_batch_without_gradients(self, mode, before):
        batches = self.stream()
        assert all(x.requires_grad for x in itertools.islice(batches, before))
        with getattr(torch, mode)():
            assert not next(batches).requires_grad or before
        assert [x.requires_grad for x in batches] == [True] * (7 - before)

    def test_those_that_were_already_ahead_are_told_of(self):
        batches = self.stream()
        with torch.no_grad():
            next(batches), next(batches)
        with pytest.warns(RuntimeWarning, match="no gradient"):
            assert [x.requires_grad for x in batches] == [False] * 2 + [True] * 4

    @needs("jax")
    def test_x64_and_the_policy(self):
        batches = bridge.prefetch(iter([np.array([0.1])] * 3), "jax")
        with x64():
            assert next(batches).dtype == np.float64
        with bridge.policy(lossy="raise"), pytest.raises(bridge.LossyConversionError):
            next(batches)
        with bridge.policy(lossy="allow"):
            assert values(batches) == [[np.float32(0.1)]]


@needs("torch")
def test_the_remedy_for_stopping_early():
    def program(wrap):
        sampler = torch.utils.data.RandomSampler(range(12), True, 70, torch.Generator().manual_seed(0))
        loader = torch.utils.data.DataLoader(range(12), 2, sampler=sampler)
        return [values(wrap(itertools.islice(loader, 15))) for _ in range(3)]

    assert program(ahead) == program(iter)


class TestOtherProcesses:
    @pytest.mark.parametrize("target", among("numpy", "torch", "jax", "tensorflow"))
    @pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
    def test_a_copy_has_the_target_and_the_options(self, target, duplicate):
        for to in (target, __import__(target), bridge.convert(np.ones(1, "f"), target)):
            batches = bridge.prefetch(Resumable(), to, depth=3, dtype="float16", device="cpu")
            batches.set_epoch(4)
            testing.assert_equal(found := list(duplicate(batches)), list(batches))
            assert {bridge.backend_of(x) for x in found} == {target}

    @needs("array_api_strict")
    def test_a_namespace_as_the_target_in_a_fresh_process(self, tmp_path):
        import array_api_strict

        (tmp_path / "batches").write_bytes(pickle.dumps(bridge.prefetch([np.ones(1)], array_api_strict)))
        code = "import pickle; print(type(*pickle.load(open('batches', 'rb'))).__module__)"
        assert run_python(code, cwd=tmp_path).stdout.startswith("array_api_strict")

    @needs("jax")
    def test_a_device_object(self):
        batches = bridge.prefetch([np.ones(1, "f")], "jax", device=jax.devices()[0])
        assert [x.devices() for x in pickle.loads(pickle.dumps(batches))] == [{jax.devices()[0]}]

    @pytest.mark.parametrize("make", [Resumable, lambda: iter(range(9))])
    def test_a_position_that_is_ahead_is_not_saved(self, make):
        batches = ahead(make())
        loop = iter(batches)
        next(loop)
        with pytest.raises(bridge.InvalidArgumentError, match="between epochs"):
            pickle.dumps(batches)
        list(loop)
        assert_transparent(lambda x: len(list(x)), lambda: pickle.loads(pickle.dumps(batches)))

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
    def test_a_forked_child_starts_its_own_loop(self):
        run_python("""
            import os, signal, numpy as np, pytest, tensorbridge as bridge
            batches = bridge.prefetch(np.eye(9), "numpy")
            loop = iter(batches)
            next(loop)
            if not (child := os.fork()):
                signal.alarm(60)
                with pytest.raises(bridge.InvalidArgumentError, match="before a fork"):
                    next(loop)
                os._exit(len(list(batches)))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9 and len(list(loop)) == 8
        """)
