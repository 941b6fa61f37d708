// Launches that do nothing, and a count of the calls that synchronise.
#include <cstdio>

#include "model.h"

namespace standin {

bool skips_kernels;
static long synchronizations;

Status launch_kernel() {
    if (skips_kernels) return OK;
    fputs("the stand-in runs no kernels\n", stderr);
    return NOT_SUPPORTED;
}

Status count_synchronization() {
    synchronizations++;
    return OK;
}

extern "C" {

// From now on a launch succeeds and does nothing, and new memory is zeroed. It needs a process of its own.
void standin_skip_kernels() { skips_kernels = true; }

// How often any thread has made a call that waits if work is queued. Freeing memory is not counted.
long standin_synchronizations() { return synchronizations; }
}

}  // namespace standin
