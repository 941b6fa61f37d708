// What the frameworks ask about the card and the library before they will start.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "model.h"

namespace standin {

int device_attribute(int attribute) {
    switch (attribute) {
#define IS(name) case CU_DEVICE_ATTRIBUTE_##name
        IS(COMPUTE_CAPABILITY_MAJOR): IS(MULTIPROCESSOR_COUNT): return 8;
        IS(WARP_SIZE): IS(MAX_BLOCKS_PER_MULTIPROCESSOR): return 32;
        IS(MAX_BLOCK_DIM_Z): return 64;
        IS(GLOBAL_MEMORY_BUS_WIDTH): return 256;
        IS(MAX_THREADS_PER_BLOCK): IS(MAX_BLOCK_DIM_X): IS(MAX_BLOCK_DIM_Y): return 1024;
        IS(MAX_THREADS_PER_MULTIPROCESSOR): return 2048;
        IS(MAX_SHARED_MEMORY_PER_BLOCK): IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN): return 48 << 10;
        IS(MAX_GRID_DIM_X): IS(MAX_GRID_DIM_Y): IS(MAX_GRID_DIM_Z): return 65535;
        IS(MAX_REGISTERS_PER_BLOCK): IS(MAX_REGISTERS_PER_MULTIPROCESSOR): return 64 << 10;
        IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR): return 96 << 10;
        IS(CLOCK_RATE): IS(MEMORY_CLOCK_RATE): return 1000000;
        IS(L2_CACHE_SIZE): return 4 << 20;
        IS(CAN_MAP_HOST_MEMORY): IS(CONCURRENT_KERNELS): IS(UNIFIED_ADDRESSING): IS(MANAGED_MEMORY):
        IS(CONCURRENT_MANAGED_ACCESS): IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED): return 1;
#undef IS
        default: return 0;
    }
}

const char *status_text(int status) {
    switch (status) {
        case OUT_OF_MEMORY: return "out of memory";
        case NOT_INITIALIZED: return "initialization error";
        case DEVICE_ASSERT: return "device-side assert triggered";
        case NO_CONTEXT: return "this thread has no context";
        case INVALID_HANDLE: return "invalid resource handle";
        case NOT_SUPPORTED: return "not supported by the stand-in";
        default: return status >= FORBIDDEN_IN_CAPTURE ? "against the rules of graph capture" : "invalid argument";
    }
}

void *find_entry_point(const char *name) {
    Dl_info self;
    dladdr((void *)status_text, &self);
    static void *library = dlopen(self.dli_fname, RTLD_NOW);
    void *newer = dlsym(library, (std::string(name) + "_v2").c_str());
    return newer ? newer : dlsym(library, name);
}

// Every entry point that is not written here is built as a call to this.
extern "C" int standin_missing(const char *name) {
    if (getenv("STANDIN_TRACE")) fprintf(stderr, "missing: %s\n", name);
    return NOT_SUPPORTED;
}

}  // namespace standin
