// libcuda, as far as XLA, tensorbridge and the tests use it. Unlike the runtime, it needs a current context.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "model.h"

using namespace standin;

namespace {

constexpr uintptr_t FIRST_CONTEXT = 0x1000;

CUcontext context_of(int device) { return device == NO_DEVICE ? nullptr : (CUcontext)(FIRST_CONTEXT + device); }

Status push_context(CUcontext context) {
    if (context) contexts.push_back((uintptr_t)context - FIRST_CONTEXT);
    return OK;
}

Status pop_context(CUcontext *out) {
    give(out, context_of(current_device()));
    if (!contexts.empty()) contexts.pop_back();
    return OK;
}

Status lack_context(const char *name) {
    if (getenv("STANDIN_TRACE")) fprintf(stderr, "no context: %s\n", name);
    return NO_CONTEXT;
}

Status describe_pointer(void *out, CUpointer_attribute which, CUdeviceptr address) {
    Block *block = block_at((void *)address);
    if (!block) return INVALID_VALUE;
    switch (which) {
        case CU_POINTER_ATTRIBUTE_CONTEXT: return give((CUcontext *)out, context_of(block->device));
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return give((int *)out, block->type);
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: return give((int *)out, block->type == MANAGED);
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return give((int *)out, block->device);
        default: return NOT_SUPPORTED;
    }
}

Status launch(Graph *graph, Stream *stream) {
    return enqueue(stream, [tasks = *graph] {
        for (const Task &task : tasks) task();
    });
}

}  // namespace

// The arguments after the parameters are an expression that gives the status.
#define ENTRY(name, parameters, ...) \
    CUresult name parameters { return (CUresult)guarded(#name, [&](Lock &lock) -> int { return __VA_ARGS__; }); }
#define IN_CONTEXT(name, parameters, ...) ENTRY(name, parameters, contexts.empty() ? lack_context(#name) : (__VA_ARGS__))

extern "C" {

// These need no device, and so outlast its faults.
CUresult cuDriverGetVersion(int *version) { return (CUresult)give(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult status, const char **text) { return (CUresult)give(text, status_text(status)); }
CUresult cuGetErrorName(CUresult status, const char **text) { return (CUresult)give(text, status_text(status)); }
CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t, CUdriverProcAddressQueryResult *missing) {
    return (CUresult)give(missing, !(*function = find_entry_point(name)));
}

CUresult cuInit(unsigned) { return (CUresult)start(); }

// Devices and contexts.
ENTRY(cuDeviceGetCount, (int *count), give(count, DEVICES))
ENTRY(cuDeviceGet, (CUdevice *device, int number), number < DEVICES ? give(device, number) : INVALID_DEVICE)
ENTRY(cuDeviceGetName, (char *name, int, CUdevice), strcpy(name, "stand-in"), OK)
ENTRY(cuDeviceGetPCIBusId, (char *id, int, CUdevice device), sprintf(id, "0000:0%d:00.0", device), OK)
ENTRY(cuDeviceGetAttribute, (int *value, CUdevice_attribute which, CUdevice), give(value, device_attribute(which)))
ENTRY(cuDeviceTotalMem, (size_t *size, CUdevice), give(size, DEVICE_BYTES))
ENTRY(cuDeviceCanAccessPeer, (int *can, CUdevice, CUdevice), give(can, false))
ENTRY(cuDevicePrimaryCtxGetState, (CUdevice, unsigned *flags, int *active), give(flags, 0), give(active, true))
ENTRY(cuDevicePrimaryCtxSetFlags, (CUdevice, unsigned), OK)
ENTRY(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device), give(context, context_of(device)))
ENTRY(cuDevicePrimaryCtxRelease, (CUdevice), OK)
ENTRY(cuCtxGetCurrent, (CUcontext *context), give(context, context_of(current_device())))
ENTRY(cuCtxSetCurrent, (CUcontext context), pop_context(nullptr), push_context(context))
ENTRY(cuCtxPushCurrent, (CUcontext context), push_context(context))
IN_CONTEXT(cuCtxPopCurrent, (CUcontext *context), pop_context(context))
IN_CONTEXT(cuCtxGetDevice, (CUdevice *device), give(device, current_device()))
IN_CONTEXT(cuCtxSynchronize, (), synchronize_device(lock))
IN_CONTEXT(cuCtxGetStreamPriorityRange, (int *least, int *most), give(least, 0), give(most, -1))

// Memory.
IN_CONTEXT(cuMemGetInfo, (size_t *free, size_t *total), give(free, DEVICE_BYTES), give(total, DEVICE_BYTES))
IN_CONTEXT(cuMemAlloc, (CUdeviceptr *out, size_t size), allocate(out, size, DEVICE))
IN_CONTEXT(cuMemHostAlloc, (void **out, size_t size, unsigned), allocate(out, size, PINNED))
ENTRY(cuMemFree, (CUdeviceptr address), release(lock, (void *)address))
ENTRY(cuMemFreeHost, (void *address), release(lock, address))
ENTRY(cuPointerGetAttribute, (void *out, CUpointer_attribute which, CUdeviceptr address),
      describe_pointer(out, which, address))
IN_CONTEXT(cuMemcpyHtoDAsync, (CUdeviceptr to, const void *from, size_t size, CUstream stream),
           copy(lock, (void *)to, from, size, stream_at(stream), true))
IN_CONTEXT(cuMemcpyDtoHAsync, (void *to, CUdeviceptr from, size_t size, CUstream stream),
           copy(lock, to, (void *)from, size, stream_at(stream), true))
IN_CONTEXT(cuMemcpyDtoDAsync, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream),
           copy(lock, (void *)to, (void *)from, size, stream_at(stream), true))
IN_CONTEXT(cuMemcpyPeerAsync, (CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t size, CUstream stream),
           copy(lock, (void *)to, (void *)from, size, stream_at(stream), true))

// Virtual memory, which XLA allocates with. Reserving allocates, and a handle is its device's number plus one.
ENTRY(cuMemGetAllocationGranularity, (size_t *size, const CUmemAllocationProp *, CUmemAllocationGranularity_flags),
      give(size, 2 << 20))
ENTRY(cuMemCreate, (CUmemGenericAllocationHandle *handle, size_t, const CUmemAllocationProp *where, unsigned long long),
      give(handle, where->location.id + 1))
ENTRY(cuMemRelease, (CUmemGenericAllocationHandle), OK)
ENTRY(cuMemAddressReserve, (CUdeviceptr *out, size_t size, size_t, CUdeviceptr, unsigned long long),
      allocate(out, size, DEVICE))
ENTRY(cuMemAddressFree, (CUdeviceptr address, size_t), release(lock, (void *)address))
ENTRY(cuMemMap, (CUdeviceptr address, size_t, size_t, CUmemGenericAllocationHandle handle, unsigned long long),
      give(&block_at((void *)address)->device, handle - 1))
ENTRY(cuMemUnmap, (CUdeviceptr, size_t), OK)
ENTRY(cuMemSetAccess, (CUdeviceptr, size_t, const CUmemAccessDesc *, size_t), OK)

// Streams.
IN_CONTEXT(cuStreamCreate, (CUstream *out, unsigned flags), give(out, create_stream(flags != CU_STREAM_NON_BLOCKING)))
IN_CONTEXT(cuStreamCreateWithPriority, (CUstream *out, unsigned flags, int),
           give(out, create_stream(flags != CU_STREAM_NON_BLOCKING)))
ENTRY(cuStreamDestroy, (CUstream stream), give(&stream_at(stream)->destroyed, true))
IN_CONTEXT(cuStreamQuery, (CUstream stream), query(stream_at(stream)))
IN_CONTEXT(cuStreamSynchronize, (CUstream stream), synchronize(lock, stream_at(stream)))
IN_CONTEXT(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned),
           wait_for_event(stream_at(stream), (Event *)event))
// XLA calls this one with no context, as CUDA allows for a stream that has its own.
ENTRY(cuLaunchHostFunc, (CUstream stream, CUhostFn function, void *data),
      contexts.empty() && stream <= CU_STREAM_PER_THREAD ? NO_CONTEXT
                                                         : call_back(stream_at(stream), [=] { function(data); }))

// Events.
IN_CONTEXT(cuEventCreate, (CUevent *out, unsigned), give(out, new Event{current_device()}))
ENTRY(cuEventDestroy, (CUevent event), delete (Event *)event, OK)
IN_CONTEXT(cuEventRecord, (CUevent event, CUstream stream), record((Event *)event, stream_at(stream)))
ENTRY(cuEventQuery, (CUevent event), query((Event *)event))
ENTRY(cuEventSynchronize, (CUevent event), synchronize(lock, (Event *)event))

// Kernels that torch compiles as it runs.
ENTRY(cuModuleLoadData, (CUmodule *, const void *), skips_kernels ? OK : NOT_SUPPORTED)
ENTRY(cuModuleGetFunction, (CUfunction *out, CUmodule, const char *name),
      skips_kernels ? give(out, name) : NOT_SUPPORTED)
ENTRY(cuLaunchKernel,
      (CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, void **, void **),
      launch_kernel())

// Graphs. One object is both the graph and its executable.
IN_CONTEXT(cuStreamBeginCapture, (CUstream stream, CUstreamCaptureMode mode),
           begin_capture(stream_at(stream), (CaptureMode)mode))
IN_CONTEXT(cuStreamEndCapture, (CUstream stream, CUgraph *graph), end_capture(stream_at(stream), (Graph **)graph))
IN_CONTEXT(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *status),
           ask_capture(stream_at(stream), (int *)status))
ENTRY(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *mode),
      give(mode, std::exchange(capture_mode, (CaptureMode)*mode)))
ENTRY(cuGraphInstantiateWithFlags, (CUgraphExec *out, CUgraph graph, unsigned long long), give(out, graph))
IN_CONTEXT(cuGraphLaunch, (CUgraphExec graph, CUstream stream), launch((Graph *)graph, stream_at(stream)))
}
