// libcudart, as far as torch and CuPy use it.
#include <cuda_runtime_api.h>

#include <cstring>
#include <utility>

#include "model.h"

using namespace standin;

namespace {

thread_local int last_error;

template <class Body> cudaError_t runtime_call(const char *name, Body body) {
    start();
    if (contexts.empty()) contexts.push_back(0);
    int status = guarded(name, body);
    if (status != OK && status != NOT_READY) last_error = status;
    return (cudaError_t)status;
}

Status set_device(int device) {
    if (device < 0 || device >= DEVICES) return INVALID_DEVICE;
    contexts.back() = device;
    return OK;
}

Status describe_device(cudaDeviceProp *card) {
    *card = {};
    strcpy(card->name, "stand-in");
    card->major = card->multiProcessorCount = 8;
    card->totalGlobalMem = DEVICE_BYTES;
    card->warpSize = 32;
    card->maxThreadsPerBlock = 1024;
    card->maxThreadsPerMultiProcessor = 2048;
    card->maxBlocksPerMultiProcessor = 32;
    card->regsPerBlock = card->regsPerMultiprocessor = 64 << 10;
    card->sharedMemPerBlock = card->sharedMemPerBlockOptin = 48 << 10;
    card->sharedMemPerMultiprocessor = 96 << 10;
    for (int axis = 0; axis < 3; axis++) card->maxGridSize[axis] = card->maxThreadsDim[axis] = 65535;
    return OK;
}

Status describe_pointer(cudaPointerAttributes *out, const void *address) {
    Block *block = block_at(address);
    *out = {};
    out->type = (cudaMemoryType)(block ? block->type : PAGEABLE);
    out->device = block ? block->device : cudaInvalidDeviceId;
    out->devicePointer = block ? (void *)address : nullptr;
    out->hostPointer = block && block->type == DEVICE ? nullptr : (void *)address;
    return OK;
}

Status describe_kernel(cudaFuncAttributes *out) {
    *out = {};
    out->maxThreadsPerBlock = 1024;
    out->numRegs = 32;
    out->ptxVersion = out->binaryVersion = 80;
    return OK;
}

}  // namespace

// The arguments after the parameters are an expression that gives the status.
#define ENTRY(name, parameters, ...) \
    cudaError_t name parameters { return runtime_call(#name, [&](Lock &lock) -> int { return __VA_ARGS__; }); }

extern "C" {

// What nvcc's generated code calls.
void **__cudaRegisterFatBinary(void *) {
    static void *handle;
    return &handle;
}
int __cudaPushCallConfiguration() { return OK; }
int __cudaPopCallConfiguration() { return OK; }
int __cudaGetKernel(const void **kernel, const void *function) { return give(kernel, function); }
ENTRY(__cudaLaunchKernel, (), launch_kernel())
ENTRY(cudaLaunchKernel, (const void *, dim3, dim3, void **, size_t, cudaStream_t), launch_kernel())
ENTRY(cudaLaunchKernelExC, (const cudaLaunchConfig_t *, const void *, void **), launch_kernel())
ENTRY(cudaFuncSetAttribute, (const void *, cudaFuncAttribute, int), OK)
ENTRY(cudaFuncGetAttributes, (cudaFuncAttributes *out, const void *), describe_kernel(out))
ENTRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor, (int *blocks, const void *, int, size_t), give(blocks, 2))
ENTRY(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int *blocks, const void *, int, size_t, unsigned),
      give(blocks, 2))

const char *cudaGetErrorString(cudaError_t status) { return status_text(status); }
const char *cudaGetErrorName(cudaError_t) { return "cudaErrorStandIn"; }
cudaError_t cudaGetLastError() { return (cudaError_t)std::exchange(last_error, OK); }
cudaError_t cudaPeekAtLastError() { return (cudaError_t)last_error; }
cudaError_t cudaDriverGetVersion(int *version) { return (cudaError_t)give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { return (cudaError_t)give(version, CUDART_VERSION); }
ENTRY(cudaGetDriverEntryPointByVersion,
      (const char *name, void **function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult *missing),
      give(missing, !(*function = find_entry_point(name))))

// Devices.
ENTRY(cudaGetDeviceCount, (int *count), give(count, DEVICES))
ENTRY(cudaGetDevice, (int *device), give(device, current_device()))
ENTRY(cudaSetDevice, (int device), set_device(device))
ENTRY(cudaGetDeviceProperties, (cudaDeviceProp *card, int), describe_device(card))
ENTRY(cudaDeviceGetAttribute, (int *value, cudaDeviceAttr which, int), give(value, device_attribute(which)))
ENTRY(cudaDeviceGetStreamPriorityRange, (int *least, int *most), give(least, 0), give(most, -1))
ENTRY(cudaDeviceCanAccessPeer, (int *can, int, int), give(can, false))
ENTRY(cudaDeviceSynchronize, (), count_synchronization(), synchronize_device(lock))

// Memory.
ENTRY(cudaMemGetInfo, (size_t *free, size_t *total), give(free, DEVICE_BYTES), give(total, DEVICE_BYTES))
ENTRY(cudaMalloc, (void **out, size_t size), allocate(out, size, DEVICE))
ENTRY(cudaMallocManaged, (void **out, size_t size, unsigned), allocate(out, size, MANAGED))
ENTRY(cudaHostAlloc, (void **out, size_t size, unsigned), allocate(out, size, PINNED))
ENTRY(cudaFree, (void *address), release(lock, address))
ENTRY(cudaFreeHost, (void *address), release(lock, address))
ENTRY(cudaPointerGetAttributes, (cudaPointerAttributes *out, const void *address), describe_pointer(out, address))
ENTRY(cudaMemcpy, (void *to, const void *from, size_t size, cudaMemcpyKind),
      copy(lock, to, from, size, stream_at(nullptr), false))
ENTRY(cudaMemcpyAsync, (void *to, const void *from, size_t size, cudaMemcpyKind, cudaStream_t stream),
      copy(lock, to, from, size, stream_at(stream), true))
ENTRY(cudaMemcpyPeerAsync, (void *to, int, const void *from, int, size_t size, cudaStream_t stream),
      copy(lock, to, from, size, stream_at(stream), true))
ENTRY(cudaMemset, (void *address, int value, size_t size), fill(address, value, size, stream_at(nullptr)))
ENTRY(cudaMemsetAsync, (void *address, int value, size_t size, cudaStream_t stream),
      fill(address, value, size, stream_at(stream)))

// Streams.
ENTRY(cudaStreamCreate, (cudaStream_t *out), give(out, create_stream(true)))
ENTRY(cudaStreamCreateWithFlags, (cudaStream_t *out, unsigned flags),
      give(out, create_stream(flags != cudaStreamNonBlocking)))
ENTRY(cudaStreamCreateWithPriority, (cudaStream_t *out, unsigned flags, int),
      give(out, create_stream(flags != cudaStreamNonBlocking)))
ENTRY(cudaStreamDestroy, (cudaStream_t stream), give(&stream_at(stream)->destroyed, true))
ENTRY(cudaStreamQuery, (cudaStream_t stream), query(stream_at(stream)))
ENTRY(cudaStreamSynchronize, (cudaStream_t stream), synchronize(lock, stream_at(stream)))
ENTRY(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned),
      wait_for_event(stream_at(stream), (Event *)event))
ENTRY(cudaLaunchHostFunc, (cudaStream_t stream, cudaHostFn_t function, void *data),
      call_back(stream_at(stream), [=] { function(data); }))
ENTRY(cudaStreamIsCapturing, (cudaStream_t stream, cudaStreamCaptureStatus *status),
      ask_capture(stream_at(stream), (int *)status))
ENTRY(cudaStreamGetCaptureInfo,
      (cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *, cudaGraph_t *,
       const cudaGraphNode_t **, const cudaGraphEdgeData **, size_t *),
      ask_capture(stream_at(stream), (int *)status))
ENTRY(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode *mode),
      give(mode, std::exchange(capture_mode, (CaptureMode)*mode)))

// Events.
ENTRY(cudaEventCreateWithFlags, (cudaEvent_t *out, unsigned), give(out, new Event{current_device()}))
ENTRY(cudaEventDestroy, (cudaEvent_t event), delete (Event *)event, OK)
ENTRY(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), record((Event *)event, stream_at(stream)))
ENTRY(cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t stream, unsigned),
      record((Event *)event, stream_at(stream)))
ENTRY(cudaEventQuery, (cudaEvent_t event), query((Event *)event))
ENTRY(cudaEventSynchronize, (cudaEvent_t event), synchronize(lock, (Event *)event))
}
