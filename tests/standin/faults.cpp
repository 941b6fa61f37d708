// Errors that last, and those that a test asks for.
#include <pthread.h>

#include <atomic>
#include <string>

#include "model.h"

namespace standin {
namespace {

std::atomic<bool> started;
std::atomic<Status> lasting{OK};
auto &refused = *new std::string;
std::atomic<int> refusals;

}  // namespace

Status start() {
    if (!started.exchange(true)) pthread_atfork(nullptr, nullptr, [] { lasting = NOT_INITIALIZED; });
    return lasting;
}

Status lasting_error() { return started ? lasting.load() : NOT_INITIALIZED; }

Status refusal_of(const char *name) {
    if (refused != name) return OK;
    refusals++;
    return OUT_OF_MEMORY;
}

extern "C" {

// Queues what a kernel with a failing assert does. Nothing recovers from it, so it needs a process of its own.
int standin_queue_fault(void *stream) {
    return guarded(__func__, [=](Lock &) { return enqueue(stream_at(stream), [] { lasting = DEVICE_ASSERT; }); });
}

// The entry point of this name fails, until another is named.
void standin_refuse(const char *name) {
    Lock lock = enter(__func__);
    refused = name;
    refusals = 0;
}
int standin_refusals() { return refusals; }
}

}  // namespace standin
