// A model of CUDA's ordering over host memory. It has two devices and runs no kernels.
//
// Queued work runs as late as CUDA allows: when something that depends on it is waited for. New memory is poisoned,
// and the host cannot read a device address. So a missing wait gives wrong data every time, and not now and then.
// As in CUDA, a fault on the device fails every later call, and so does a fork once CUDA has started.
//
// A kernel launch is refused, until a test asks for launches that do nothing. torch's host code then runs to its end,
// with zeros for results, and the calls in which it synchronises are counted.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

namespace standin {

// The runtime and the driver number these alike.
enum Status {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    INVALID_DEVICE = 101,
    NO_CONTEXT = 201,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_READY = 600,
    DEVICE_ASSERT = 710,
    NOT_SUPPORTED = 801,
    FORBIDDEN_IN_CAPTURE = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
    CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
};
enum MemoryType { PAGEABLE, PINNED, DEVICE, MANAGED };
enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };
constexpr int DEVICES = 2, NO_DEVICE = -1;
constexpr size_t DEVICE_BYTES = size_t{1} << 32;

using Lock = std::unique_lock<std::mutex>;
using Task = std::function<void()>;
using Graph = std::vector<Task>;
struct Stream;

// A place in a stream: it is reached when the stream has done that many pieces of work.
struct Point {
    Stream *stream = nullptr;
    size_t position = 0;
    bool is_reached() const;
};

struct Work {
    std::vector<Point> after;
    Task task;
};

struct Capture {
    Stream *origin;
    CaptureMode mode;
    Graph graph;
    std::set<Stream *> unjoined;
    bool invalidated = false;
};

struct Stream {
    int device;
    bool blocking, legacy = false, running = false, destroyed = false;
    size_t queued = 0, done = 0;
    std::deque<Work> work;
    std::shared_ptr<Capture> capture;
};

struct Event {
    int device;
    Point point;
    std::shared_ptr<Capture> capture;
};

struct Block {
    char *address, *bytes;  // they differ for device memory
    size_t size;
    MemoryType type;
    int device;
};

// One lock guards everything. An entry point holds it, and lets go only while work runs or it waits.
Lock enter(const char *name);

// faults.cpp
Status start();  // cuInit does, and so does any call of the runtime
Status lasting_error();
Status refusal_of(const char *name);

// Runs an entry point. A fault may come to light while it waits.
template <class Body> int guarded(const char *name, Body body) {
    if (lasting_error()) return lasting_error();  // before the lock, which a fork may have left held
    Lock lock = enter(name);
    int status = refusal_of(name);
    if (!status) status = body(lock);
    return lasting_error() ? lasting_error() : status;
}

// streams.cpp
extern thread_local std::vector<int> contexts;  // a stack, with one primary context for each device
extern thread_local CaptureMode capture_mode;
int current_device();
Stream *create_stream(bool blocking);
Stream *stream_at(const void *handle);
Status enqueue(Stream *stream, Task task);
Status call_back(Stream *stream, Task task);
Status query(Stream *stream);
Status query(Event *event);
Status synchronize(Lock &lock, Stream *stream);
Status synchronize(Lock &lock, Event *event);
Status synchronize_device(Lock &lock);
Status record(Event *event, Stream *stream);
Status wait_for_event(Stream *stream, Event *event);
Status begin_capture(Stream *stream, CaptureMode mode);
Status end_capture(Stream *stream, Graph **graph);
Status ask_capture(Stream *stream, int *state);  // 0: none, 1: active, 2: invalidated
Status check_unsafe_call();

// kernels.cpp
extern bool skips_kernels;
Status launch_kernel();
Status count_synchronization();

// memory.cpp
Block *block_at(const void *address);
Status allocate(void *out, size_t size, MemoryType type);
Status release(Lock &lock, void *address);
Status copy(Lock &lock, void *to, const void *from, size_t size, Stream *stream, bool asynchronous);
Status fill(void *address, int value, size_t size, Stream *stream);

// device.cpp
int device_attribute(int attribute);
const char *status_text(int status);
void *find_entry_point(const char *name);

template <class Out, class Value> Status give(Out *out, Value value) {
    if (out) *out = (Out)value;
    return OK;
}

}  // namespace standin
