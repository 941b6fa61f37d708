"""Lists the public surface as plain data. Run it on a release to record that release in tests/data."""

import argparse
import dataclasses
import importlib
import inspect
import json
import pickle
import sys
import unittest.mock

import numpy as np

import tensorbridge as bridge

MODULES = ("tensorbridge", "tensorbridge.backends", "tensorbridge.testing", "tensorbridge.bench")


def parameters(function):
    """[name, kind, default] for each, where a required one has no default."""
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [repr(p.default)])]
        if not isinstance(p.default, frozenset)
        else [p.name, p.kind.name, repr(sorted(p.default))]
        for p in inspect.signature(function).parameters.values()
    ]


def _is_ours(kind):
    return kind.__module__.startswith("tensorbridge")


def _class_entries(name, kind):
    entry = {"bases": sorted(base.__name__ for base in kind.__mro__[1:])}
    if not issubclass(kind, BaseException):
        private = [p for p in parameters(kind) if p[0].startswith("_")]
        entry["parameters"] = None if private else parameters(kind)  # None: not for users to construct
        entry["abstract"] = sorted(getattr(kind, "__abstractmethods__", ()))
    yield name, entry
    members = {member for base in filter(_is_ours, kind.__mro__) for member in vars(base)}
    members |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for member in sorted(members):
        if not member.startswith("_") or member in ("__enter__", "__exit__", "__call__"):
            value = getattr(kind, member, None)
            yield f"{name}.{member}", {"parameters": parameters(value)} if inspect.isroutine(value) else {}


def _command_entries(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, child in action.choices.items():
                yield from _command_entries(f"{name} {command}", child)
        for flag in action.option_strings:
            yield f"{name} {flag}", {}


def _parser():
    from tensorbridge._cli import main

    with unittest.mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        try:
            main(["doctor"])
        except SystemExit:
            return parse.call_args[0][0]


def surface():
    entries = dict(_command_entries("tensorbridge", _parser()))
    for module in map(importlib.import_module, MODULES):
        for member in module.__all__:
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            if isinstance(value, type):
                entries.update(_class_entries(name, value))
            else:
                entries[name] = {"parameters": parameters(value)} if callable(value) else {}
    return entries


def objects():
    """What users may have pickled: every public function and class, and the values that they return."""
    modules = map(importlib.import_module, MODULES)
    names = {(module.__name__, name): getattr(module, name) for module in modules for name in module.__all__}
    with bridge.watch() as watching:
        exec(compile("bridge.to_numpy(np.ones(2), copy=True)", "program.py", "exec"))  # an event stores its path
    return {
        "names": {key: value for key, value in names.items() if callable(value)},
        "info": bridge.backends.ArrayInfo("a", (2,), np.dtype("f4"), device=bridge.backends.Device("cuda", 1)),
        "blocker": bridge.backends.Blocker(dict, "items", copies=True),
        "plan": bridge.explain(np.ones(2), "numpy", copy=True),
        "description": bridge.describe(np.ones(2)),
        "event": watching.events[0],
        "report": bridge.Report.load("tests/data/watch-v2.json"),
        "results": bridge.bench.Results.load("tests/data/bench-v1.json"),
        "error": bridge.CopyRequiredError("no"),
    }


def record(release):
    """Mode "x", because what a release wrote is never written again."""
    with open(f"tests/data/surface-{release}.json", "x") as file:
        file.write("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in surface().items()) + "\n}\n")
    with open(f"tests/data/objects-{release}.pickle", "xb") as file:
        pickle.dump(objects(), file, protocol=4)


if __name__ == "__main__":
    record(sys.argv[1])
