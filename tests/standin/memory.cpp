// Allocations, and what a copy does with each kind of memory.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <string>

#include "model.h"

namespace standin {
namespace {

constexpr int POISON = 0xCD;
constexpr size_t LARGEST_POISONED = 32 << 20;      // beyond this are XLA's arenas, which it mostly never touches
constexpr size_t LARGEST_UNBLOCKING_UPLOAD = 64 << 10;  // from pageable memory, as CUDA documents

auto &blocks = *new std::map<const char *, Block>;
size_t pinned_bytes;
bool refuses_to_pin;

char *map(size_t size, int protection) {
    void *memory = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return memory == MAP_FAILED ? nullptr : (char *)memory;
}

struct Span {
    char *bytes;
    MemoryType type;
    bool overruns;
};

Span span_at(const void *address, size_t size) {
    Block *block = block_at(address);
    if (!block) return {(char *)address, PAGEABLE, false};
    size_t offset = (const char *)address - block->address;
    return {block->bytes + offset, block->type, offset + size > block->size};
}

}  // namespace

Block *block_at(const void *address) {
    auto after = blocks.upper_bound((const char *)address);
    if (after == blocks.begin()) return nullptr;
    Block &block = std::prev(after)->second;
    return (const char *)address < block.address + block.size ? &block : nullptr;
}

Status allocate(void *out, size_t size, MemoryType type) {
    if (Status status = check_unsafe_call()) return status;
    if (!size) return give((void **)out, nullptr);
    char *bytes = type == PINNED && refuses_to_pin ? nullptr : map(size, PROT_READ | PROT_WRITE);
    char *address = bytes && type == DEVICE ? map(size, PROT_NONE) : bytes;
    if (!address) return OUT_OF_MEMORY;
    if (size <= LARGEST_POISONED && !skips_kernels) memset(bytes, POISON, size);
    if (type == PINNED) pinned_bytes += size;
    blocks[address] = {address, bytes, size, type, current_device()};
    return give((void **)out, address);
}

Status release(Lock &lock, void *address) {
    if (!address) return OK;
    if (!blocks.count((char *)address)) return INVALID_VALUE;
    for (int device = 0; device < DEVICES; device++) {
        contexts.push_back(device);
        Status status = synchronize_device(lock);
        contexts.pop_back();
        if (status) return status;
    }
    Block block = blocks.extract((char *)address).mapped();
    if (block.type == PINNED) pinned_bytes -= block.size;
    if (block.type == DEVICE) munmap(block.address, block.size);
    munmap(block.bytes, block.size);
    return OK;
}

Status copy(Lock &lock, void *to, const void *from, size_t size, Stream *stream, bool asynchronous) {
    if (!size) return OK;
    Span target = span_at(to, size), source = span_at(from, size);
    if (target.overruns || source.overruns) return INVALID_VALUE;
    if (source.type == PAGEABLE && target.type >= DEVICE) {  // read before the call returns
        if (!asynchronous || size > LARGEST_UNBLOCKING_UPLOAD)
            if (Status status = synchronize(lock, stream)) return status;
        return enqueue(stream, [=, staged = std::string(source.bytes, size)] { memcpy(target.bytes, staged.data(), size); });
    }
    if (Status status = enqueue(stream, [=] { memmove(target.bytes, source.bytes, size); })) return status;
    bool is_pageable = target.type == PAGEABLE || source.type == PAGEABLE;
    bool stays_on_device = target.type == DEVICE && source.type == DEVICE;
    return is_pageable || !(asynchronous || stays_on_device) ? synchronize(lock, stream) : OK;
}

Status fill(void *address, int value, size_t size, Stream *stream) {
    Span target = span_at(address, size);
    return target.overruns ? INVALID_VALUE : enqueue(stream, [=] { memset(target.bytes, value, size); });
}

extern "C" {
size_t standin_pinned_bytes() { return pinned_bytes; }
void standin_refuse_to_pin(bool refuses) { refuses_to_pin = refuses; }
}

}  // namespace standin
