// Streams, events, graph capture, and the controls that tests have over them.
#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include "model.h"

namespace standin {

thread_local std::vector<int> contexts;
thread_local CaptureMode capture_mode = GLOBAL;

namespace {

using Clock = std::chrono::steady_clock;
constexpr auto LONGEST_PAUSE = std::chrono::seconds(5);

// Never destroyed, because the frameworks still call in while the process exits.
auto &mutex = *new std::mutex;
auto &changed = *new std::condition_variable;
auto &streams = *new std::vector<Stream *>;
auto &callbacks = *new std::deque<Point>;

thread_local long host_waits;
bool ignores_waits;
Stream *first_awaited;

struct {
    bool active, expired;
    std::thread::id owner;
    Clock::time_point deadline;
} pause;

void run_to(Lock &lock, Point point) {
    while (!point.is_reached()) {
        Stream *stream = point.stream;
        if (stream->running) {
            changed.wait(lock);
            continue;
        }
        stream->running = true;
        Work work = std::move(stream->work.front());
        stream->work.pop_front();
        for (Point earlier : work.after) run_to(lock, earlier);
        if (work.task) {
            lock.unlock();
            work.task();
            work.task = nullptr;
            lock.lock();
        }
        stream->done++;
        stream->running = false;
        changed.notify_all();
    }
}

// The deadline frees a test that is itself waiting for another thread, as XLA's waits do.
void sit_out_pause(Lock &lock, Point point) {
    while (pause.active && pause.owner != std::this_thread::get_id() && !point.is_reached()) {
        if (Clock::now() >= pause.deadline) pause.active = false, pause.expired = true;
        else changed.wait_until(lock, pause.deadline);
    }
}

Status block_until(Lock &lock, Point point) {
    if (point.is_reached()) return OK;
    host_waits++;
    sit_out_pause(lock, point);
    run_to(lock, point);
    return OK;
}

// XLA learns that work is done from callbacks, and nobody waits for those.
void deliver_callbacks() {
    Lock lock(mutex);
    for (;;) {
        changed.wait(lock, [] { return !callbacks.empty(); });
        Point next = callbacks.front();
        callbacks.pop_front();
        sit_out_pause(lock, next);
        run_to(lock, next);
    }
}

// The legacy stream and the blocking streams of its device wait for each other.
bool are_coupled(Stream *a, Stream *b) {
    return a != b && a->device == b->device && a->blocking && b->blocking && (a->legacy || b->legacy);
}

Point append(Stream *stream, Task task, Point also_after = {}) {
    std::vector<Point> after;
    for (Stream *other : streams)
        if (other->done < other->queued && are_coupled(stream, other)) after.push_back({other, other->queued});
    if (!also_after.is_reached()) after.push_back(also_after);
    if (task || !after.empty()) {
        stream->work.push_back({std::move(after), std::move(task)});
        stream->queued++;
    }
    return {stream, stream->queued};
}

Point end_of(Stream *stream) { return append(stream, nullptr); }

Status invalidate(Capture &capture, Status why) {
    capture.invalidated = true;
    return why;
}

Status check_use(Stream *stream) {
    if (stream->destroyed) return INVALID_HANDLE;
    for (Stream *other : streams)
        if (other->capture && stream->legacy && are_coupled(stream, other))
            return invalidate(*other->capture, CAPTURE_IMPLICIT);
    return stream->capture && stream->capture->invalidated ? CAPTURE_INVALIDATED : OK;
}

Status check_inspection(Stream *stream) {
    if (stream->capture) return invalidate(*stream->capture, FORBIDDEN_IN_CAPTURE);
    Status status = check_use(stream);
    return status ? status : check_unsafe_call();
}

Status check_inspection(Event *event) {
    return event->capture ? invalidate(*event->capture, CAPTURED_EVENT) : check_unsafe_call();
}

}  // namespace

bool Point::is_reached() const { return !stream || stream->done >= position; }

Lock enter(const char *name) {
    static const bool traces = getenv("STANDIN_TRACE");
    if (traces) fprintf(stderr, "%s\n", name);
    return Lock(mutex);
}

int current_device() { return contexts.empty() ? NO_DEVICE : contexts.back(); }

Stream *create_stream(bool blocking) { return streams.emplace_back(new Stream{current_device(), blocking}); }

Stream *stream_at(const void *handle) {
    constexpr uintptr_t PER_THREAD = 2;  // 0 and 1 both name the legacy stream
    static Stream *legacy[DEVICES];
    static thread_local Stream *per_thread[DEVICES];
    if ((uintptr_t)handle > PER_THREAD) return (Stream *)handle;
    Stream *&stream = ((uintptr_t)handle == PER_THREAD ? per_thread : legacy)[current_device()];
    if (!stream) (stream = create_stream(true))->legacy = (uintptr_t)handle != PER_THREAD;
    return stream;
}

// Allocating, querying and waiting spoil a capture, even one on another stream or in another thread.
Status check_unsafe_call() {
    if (capture_mode == RELAXED) return OK;
    for (Stream *stream : streams)
        if (stream->capture && stream->capture->mode != RELAXED)
            return invalidate(*stream->capture, FORBIDDEN_IN_CAPTURE);
    return OK;
}

Status enqueue(Stream *stream, Task task) {
    if (Status status = check_use(stream)) return status;
    if (stream->capture) {
        stream->capture->graph.push_back(std::move(task));
        if (stream != stream->capture->origin) stream->capture->unjoined.insert(stream);
    } else {
        append(stream, std::move(task));
    }
    return OK;
}

Status call_back(Stream *stream, Task task) {
    static std::once_flag started;
    std::call_once(started, [] { std::thread(deliver_callbacks).detach(); });
    if (Status status = enqueue(stream, std::move(task))) return status;
    callbacks.push_back({stream, stream->queued});
    changed.notify_all();
    return OK;
}

Status query(Stream *stream) {
    Status status = check_inspection(stream);
    return status ? status : end_of(stream).is_reached() ? OK : NOT_READY;
}

Status query(Event *event) {
    Status status = check_inspection(event);
    return status ? status : event->point.is_reached() ? OK : NOT_READY;
}

Status synchronize(Lock &lock, Stream *stream) {
    count_synchronization();
    Status status = check_inspection(stream);
    return status ? status : block_until(lock, end_of(stream));
}

Status synchronize(Lock &lock, Event *event) {
    count_synchronization();
    Status status = check_inspection(event);
    return status ? status : block_until(lock, event->point);
}

Status synchronize_device(Lock &lock) {
    if (Status status = check_unsafe_call()) return status;
    for (Stream *stream : std::vector<Stream *>(streams))
        if (stream->device == current_device()) block_until(lock, {stream, stream->queued});
    streams.erase(std::remove_if(streams.begin(), streams.end(),
                                 [](Stream *each) { return each->destroyed && each->done == each->queued; }),
                  streams.end());
    return OK;
}

Status record(Event *event, Stream *stream) {
    if (event->device != stream->device) return INVALID_HANDLE;
    if (Status status = check_use(stream)) return status;
    event->capture = stream->capture;
    event->point = stream->capture ? Point{stream, 0} : end_of(stream);
    return OK;
}

Status wait_for_event(Stream *stream, Event *event) {
    if (Status status = check_use(stream)) return status;
    if (event->capture) {  // the stream joins the capture
        if (stream->legacy) return invalidate(*event->capture, CAPTURE_IMPLICIT);
        stream->capture = event->capture;
        if (stream == event->capture->origin) event->capture->unjoined.erase(event->point.stream);
        return OK;
    }
    if (stream->capture) return invalidate(*stream->capture, CAPTURE_ISOLATION);
    if (!first_awaited) first_awaited = event->point.stream;
    if (!ignores_waits) append(stream, nullptr, event->point);
    return OK;
}

Status begin_capture(Stream *stream, CaptureMode mode) {
    if (stream->legacy) return FORBIDDEN_IN_CAPTURE;
    if (stream->capture) return ILLEGAL_STATE;
    stream->capture = std::make_shared<Capture>(Capture{stream, mode});
    return OK;
}

Status end_capture(Stream *stream, Graph **graph) {
    std::shared_ptr<Capture> capture = stream->capture;
    if (!capture || capture->origin != stream) return ILLEGAL_STATE;
    for (Stream *member : streams)
        if (member->capture == capture) member->capture = nullptr;
    if (capture->invalidated) return CAPTURE_INVALIDATED;
    return capture->unjoined.empty() ? give(graph, new Graph(capture->graph)) : CAPTURE_UNJOINED;
}

Status ask_capture(Stream *stream, int *state) {
    for (Stream *other : streams)
        if (other->capture && stream->legacy && are_coupled(stream, other)) return CAPTURE_IMPLICIT;
    return give(state, !stream->capture ? 0 : stream->capture->invalidated ? 2 : 1);
}

extern "C" {

// How often the calling thread has blocked on unfinished work.
long standin_host_waits() { return host_waits; }

// The control: no stream waits for another.
void standin_ignore_waits(bool ignores) { ignores_waits = ignores; }

// Until standin_resume, work runs only when the calling thread waits for it.
void standin_pause() {
    Lock lock(mutex);
    pause = {true, false, std::this_thread::get_id(), Clock::now() + LONGEST_PAUSE};
}

// Returns whether the pause ran out first.
bool standin_resume() {
    Lock lock(mutex);
    pause.active = false;
    changed.notify_all();
    return std::exchange(pause.expired, false);
}

// Every other stream races ahead of these, which run only as far as they are waited for.
void standin_overtake(const void **handles, int count) {
    Lock lock(mutex);
    std::set<Stream *> slow;
    for (int n = 0; n < count; n++) slow.insert(stream_at(handles[n]));
    for (Stream *stream : std::vector<Stream *>(streams))
        if (!slow.count(stream)) run_to(lock, {stream, stream->queued});
}

// The first stream that another has waited for since the last call. It finds XLA's compute stream.
void *standin_awaited_stream() {
    Lock lock(mutex);
    return std::exchange(first_awaited, nullptr);
}
}

}  // namespace standin
