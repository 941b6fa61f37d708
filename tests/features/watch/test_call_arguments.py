"""Reading a call's device argument from bytecode, which differs with each version of Python."""

import sys

import pytest
from oracle import have

if not have("torch"):
    pytest.skip("this environment has no torch", allow_module_level=True)

from tensorbridge.backends._torch._bytecode import arguments_of_call

# Each call, and the variables that its device is read from.
CALLS = {
    "f(a, device=b)": "b",
    "f(a.real, c, device=b.real, dtype=c)": "b",
    "f(abs(a), dtype=c, device=abs(b))": "b",
    "f(a if c else 0, device=b)": "b",
    "f(a, device=b if c else 0)": "bc",
    "f(a, device=0 if c else b, dtype=a)": "bc",
    "f(a, device=b or c, dtype=a or 0)": "bc",
    "f([a for _ in (1, 2)], device=b, dtype=[c for _ in (1, 2)])": "b",
    "f(\n a,\n device=b,\n dtype=c,\n)": "b",
    "f(*[a], device=b)": "b",
    "f(b, dtype=c)": "b",
    "f(b if a else c)": "abc",
    "f(f'{a}', device=f'{b}')": "b",
}


@pytest.mark.parametrize("statement", ["return {}", "result = {}; return result"])
@pytest.mark.parametrize("call", CALLS)
def test_the_words_of_the_device(call, statement):
    def f(*args, **kwargs):
        frame = sys._getframe(1)
        return arguments_of_call(frame.f_code, frame.f_lasti).place() & set("abc")

    names = {}
    exec(f"def run(f, a, b, c):\n    {statement.format(call)}", names)
    assert names["run"](f, 0, 0, 0) == set(CALLS[call])
