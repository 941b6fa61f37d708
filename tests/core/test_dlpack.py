"""Our declarations of DLPack's structures, in C and in ctypes, against the upstream header that torch ships."""

import ctypes
import importlib.util
import subprocess
from pathlib import Path

import pytest
from oracle import ROOT, needs

from tensorbridge._core import _dlpack, _dtypes

TENSOR = {"data": "data", "device_type": "device.device_type", "device_id": "device.device_id", "ndim": "ndim"}
TENSOR |= {name: f"dtype.{name}" for name in ("code", "bits", "lanes")}
TENSOR |= {name: name for name in ("shape", "strides", "byte_offset")}
LEGACY = {"tensor": "dl_tensor", "context": "manager_ctx", "deleter": "deleter"}
VERSIONED = {"major": "version.major", "minor": "version.minor", "flags": "flags", **LEGACY}
EXCHANGE = {
    "major": "header.version.major",
    "minor": "header.version.minor",
    "older_table": "header.prev_api",
    "allocate": "managed_tensor_allocator",
    "export_managed": "managed_tensor_from_py_object_no_sync",
    "import_managed": "managed_tensor_to_py_object_no_sync",
    "describe": "dltensor_from_py_object_no_sync",
    "current_work_stream": "current_work_stream",
}
STRUCTURES = [
    ("DLTensor", "dl_tensor", _dlpack.Tensor, TENSOR),
    ("DLManagedTensor", "dl_legacy", _dlpack._Legacy, LEGACY),
    ("DLManagedTensorVersioned", "dl_versioned", _dlpack._Versioned, VERSIONED),
    ("DLPackExchangeAPI", "dl_exchange", None, EXCHANGE),
]


def claims():
    """Pairs of C expressions that must be equal."""
    for theirs, ours, in_python, fields in STRUCTURES:
        yield f"sizeof({theirs})", f"sizeof({ours})"
        if in_python:
            yield f"sizeof({theirs})", ctypes.sizeof(in_python)
        for our_name, their_name in fields.items():
            offset, size = f"offsetof({theirs}, {their_name})", f"sizeof((({theirs} *)0)->{their_name})"
            yield offset, f"offsetof({ours}, {our_name})"
            yield size, f"sizeof((({ours} *)0)->{our_name})"
            if in_python:
                yield offset, getattr(in_python, our_name).offset
                yield size, getattr(in_python, our_name).size
    for name in ("CPU", "Int", "UInt", "Float", "Complex", "Bool"):
        yield f"kDL{name}", f"DL_{name.upper()}"
    devices = {"CUDA": "CUDA", "CUDAHost": "CUDA_PINNED", "ROCMHost": "ROCM_PINNED", "CUDAManaged": "CUDA_MANAGED"}
    yield from ((f"kDL{theirs}", getattr(_dlpack, ours)) for theirs, ours in devices.items())
    for name in _dtypes.EXTENDED:
        yield "kDLBfloat" if name == "bfloat16" else f"kDL{name.capitalize()}", _dlpack._EXTENDED_CODES[name]
    yield "DLPACK_FLAG_BITMASK_READ_ONLY", _dlpack._READ_ONLY


def compile_claims(pairs):
    headers = [
        Path(importlib.util.find_spec("torch").origin).parent / "include/ATen/dlpack.h",
        ROOT / "src/tensorbridge/_native/dlpack.h",
    ]
    source = [f'#include "{header}"' for header in headers]
    source += [f'_Static_assert((long){theirs} == (long){ours}, "{theirs}");' for theirs, ours in pairs]
    command = ["cc", "-fsyntax-only", "-x", "c", "-"]
    return subprocess.run(command, input="\n".join(source), capture_output=True, text=True)


@pytest.mark.once
@needs("torch")
def test_our_declarations_match_upstream():
    done = compile_claims(claims())
    assert done.returncode == 0, done.stderr
    assert "static assertion failed" in compile_claims([("sizeof(DLTensor)", "sizeof(dl_legacy)")]).stderr.lower()
