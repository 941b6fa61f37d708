"""A stand-in for the CUDA runtime, under real CuPy and real torch Python code.

"Device" memory is host memory. Work on a stream is queued, and runs only when something that depends on it
is waited for, so a missing dependency gives stale values every time. No kernels run. This checks the order
of our calls, and is no evidence of how a GPU behaves.
"""

import contextlib
import ctypes
import importlib.machinery
import itertools
import sys
import types
from ctypes import c_int, c_size_t, c_ssize_t, c_void_p, py_object

import numpy as np

NOT_READY = 600


class Runtime:
    def __init__(self):
        self.device = 0
        self.queues = {}  # stream: [work, ...]
        self.done = {}  # stream: how much of its queue has run
        self.events = {}  # event: (stream, position)
        self.blocks = {}  # address: (array, memory type)
        self.host_waits = []
        self.handles = itertools.count(1000)

    def key(self, stream):
        return ("default", self.device) if stream in (0, 1) else stream

    def enqueue(self, stream, work):
        self.queues.setdefault(self.key(stream), []).append(work)

    def position(self, stream):
        return self.key(stream), len(self.queues.get(self.key(stream), ()))

    def run_to(self, key, position):
        while self.done.get(key, 0) < position:
            self.done[key] = self.done.get(key, 0) + 1
            self.queues[key][self.done[key] - 1]()

    def host_wait(self, key, position):
        self.host_waits.append(key)
        self.run_to(key, position)

    def reached(self, key, position):
        return self.done.get(key, 0) >= position

    def wait_event(self, stream, event):
        point = self.events[event]
        self.enqueue(stream, lambda: self.run_to(*point))

    def allocate(self, size, kind):
        block = np.zeros(size + 512, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 512
        self.blocks[address] = (block, kind)
        return address

    def memory_type(self, address):
        return next(
            (kind for start, (block, kind) in self.blocks.items() if 0 <= address - start < block.size - 512), 0
        )

    def copy_later(self, dst, src, size, stream):
        if self.memory_type(src):
            self.enqueue(stream, lambda: ctypes.memmove(dst, src, size))
        else:  # pageable memory is read before the call returns
            staged = ctypes.string_at(src, size)
            self.enqueue(stream, lambda: ctypes.memmove(dst, staged, size))

    def copy_now(self, dst, src, size):
        self.host_wait(*self.position(0))
        ctypes.memmove(dst, src, size)


cuda = Runtime()
_P, _O = c_ssize_t, py_object
_ENTRIES = {
    "getDeviceCount": (c_int, [], lambda: 2),
    "getDevice": (c_int, [], lambda: cuda.device),
    "setDevice": (_O, [c_int], lambda device: setattr(cuda, "device", device)),
    "deviceGetAttribute": (c_int, [c_int, c_int], lambda *_: 0),
    "deviceCanAccessPeer": (c_int, [c_int, c_int], lambda *_: 0),
    "_deviceEnsurePeerAccess": (_O, [c_int], lambda _: None),
    "malloc": (_P, [c_size_t], lambda size: cuda.allocate(size, 2)),
    "mallocManaged": (_P, [c_size_t], lambda size: cuda.allocate(size, 3)),
    "hostAlloc": (_P, [c_size_t, c_int], lambda size, _: cuda.allocate(size, 1)),
    "pointerGetMemoryType": (c_int, [_P], cuda.memory_type),
    "streamCreate": (_P, [], lambda: next(cuda.handles)),
    "streamCreateWithFlags": (_P, [c_int], lambda _: next(cuda.handles)),
    "streamCreateWithPriority": (_P, [c_int, c_int], lambda *_: next(cuda.handles)),
    "streamIsCapturing": (c_int, [_P], lambda _: 0),
    "streamQuery": (_O, [_P], lambda stream: 0 if cuda.reached(*cuda.position(stream)) else NOT_READY),
    "streamSynchronize": (_O, [_P], lambda stream: cuda.host_wait(*cuda.position(stream))),
    "streamWaitEvent": (_O, [_P, _P], cuda.wait_event),
    "eventCreateWithFlags": (_P, [c_int], lambda _: next(cuda.handles)),
    "eventRecord": (_O, [_P, _P], lambda event, stream: cuda.events.update({event: cuda.position(stream)})),
    "eventQuery": (_O, [_P], lambda event: 0 if cuda.reached(*cuda.events[event]) else NOT_READY),
    "eventSynchronize": (_O, [_P], lambda event: cuda.host_wait(*cuda.events[event])),
    "memcpy": (_O, [_P, _P, c_size_t, c_int], lambda dst, src, size, _: cuda.copy_now(dst, src, size)),
    "memcpyAsync": (_O, [_P, _P, c_size_t, c_int, _P], lambda d, s, n, _, stream: cuda.copy_later(d, s, n, stream)),
    **{name: (_O, [_P], lambda _: None) for name in ("free", "freeHost", "streamDestroy", "eventDestroy")},
}
_alive = []


def _patch_runtime(module):
    api = ctypes.pythonapi
    get_name = ctypes.PYFUNCTYPE(c_void_p, py_object)(("PyCapsule_GetName", api))
    new = ctypes.PYFUNCTYPE(py_object, c_void_p, c_void_p, c_void_p)(("PyCapsule_New", api))
    for name, (result, arguments, function) in _ENTRIES.items():
        # Cython passes more arguments after these, which the C calling convention lets us ignore.
        callback, old = ctypes.PYFUNCTYPE(result, *arguments)(function), module.__pyx_capi__[name]
        _alive.append((callback, old))
        ctypes.pythonapi.Py_IncRef(py_object(callback))  # CuPy's destructors still call it at exit
        module.__pyx_capi__[name] = new(ctypes.cast(callback, c_void_p), get_name(old), None)
        setattr(module, name, function)
    module.pointerGetAttributes = lambda address: types.SimpleNamespace(type=cuda.memory_type(address), device=0)


def import_cupy():
    """The table must be replaced after CuPy's runtime module runs, and before its other modules link to it."""
    assert "cupy" not in sys.modules
    loader = importlib.machinery.ExtensionFileLoader
    original = loader.exec_module

    def exec_module(self, module):
        original(self, module)
        if module.__name__ == "cupy_backends.cuda.api.runtime":
            _patch_runtime(module)

    loader.exec_module = exec_module
    try:
        import cupy
    finally:
        loader.exec_module = original

    def astype(x, dtype=None, order="K", copy=True):
        """In place of the kernel."""
        out = cupy.empty(x.shape, dtype or x.dtype)
        source, target = host_view(x), host_view(out)
        cuda.enqueue(cupy.cuda.get_current_stream().ptr, lambda: np.copyto(target, source, casting="unsafe"))
        return out

    cupy.ndarray.astype = astype
    cupy.ndarray.copy = lambda x, order="C": astype(x)
    return cupy


def host_view(x):
    """What is in a CuPy array's memory right now."""
    interface = {
        "version": 3,
        "data": (x.data.ptr, False),
        "shape": x.shape,
        "strides": x.strides,
        "typestr": x.dtype.str,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


class TorchStream:
    current = None

    def __init__(self, pointer=0, device=None):
        self.cuda_stream = pointer

    def __eq__(self, other):
        return self.cuda_stream == other.cuda_stream

    def query(self):
        return cuda.reached(*cuda.position(self.cuda_stream))

    def synchronize(self):
        cuda.host_wait(*cuda.position(self.cuda_stream))

    def wait_event(self, event):
        cuda.wait_event(self.cuda_stream, event.handle)


class TorchEvent:
    def record(self, stream):
        self.handle = next(cuda.handles)
        cuda.events[self.handle] = cuda.position(stream.cuda_stream)


def patch_torch(torch):
    """Returns a tensor class that says it is on cuda:0."""
    TorchStream.current = TorchStream()
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda _: contextlib.nullcontext(),
        current_stream=lambda device=None: TorchStream.current,
        default_stream=lambda device=None: TorchStream(),
        ExternalStream=TorchStream,
        Event=TorchEvent,
    )

    class OnCuda(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        device, is_cpu = torch.device("cuda:0"), False

        def detach(self):
            return torch.Tensor.detach(self).as_subclass(OnCuda)

        def __dlpack__(self, **options):
            capsule = torch.Tensor.__dlpack__(self, **options)
            pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, ctypes.c_char_p)(
                ("PyCapsule_GetPointer", ctypes.pythonapi)
            )
            (ctypes.c_int32 * 2).from_address(pointer(capsule, b"dltensor") + 8)[:] = (2, 0)
            return capsule

    return OnCuda
