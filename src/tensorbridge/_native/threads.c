/* Threads live for one copy only. There is no pool, so nothing spins, and nothing breaks at fork. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "copy.h"

#define MAX_THREADS 8 /* more do not add memory bandwidth */

static long usable_cpus(void) {
#ifdef __linux__
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof set, &set) == 0) return CPU_COUNT(&set);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}

/* A container's CPU quota, which affinity does not show. */
static long quota_cpus(void) {
    static long cpus;
    if (!cpus) {
        long quota, period;
        FILE *file = fopen("/sys/fs/cgroup/cpu.max", "r");
        bool limited = file && fscanf(file, "%ld %ld", &quota, &period) == 2 && period > 0;
        cpus = limited ? TB_MAX(1, quota / period) : MAX_THREADS;
        if (file) fclose(file);
    }
    return cpus;
}

/* Call with the GIL held: it reads the environment. */
int tb_thread_limit(void) {
    long limit = usable_cpus(), quota = quota_cpus();
    const char *setting = getenv("OMP_NUM_THREADS");
    long asked = setting ? strtol(setting, NULL, 10) : 0;
    limit = TB_MIN(limit, quota);
    if (asked > 0) limit = TB_MIN(limit, asked);
    return (int)TB_MAX(1, TB_MIN(limit, MAX_THREADS));
}

/* Left alone, Linux may queue a new thread behind its busy parent for longer than the copy takes. */
static void keep_off_this_cpu(pthread_attr_t *attributes) {
#ifdef __GLIBC__
    cpu_set_t set;
    int cpu = sched_getcpu();
    if (cpu < 0 || sched_getaffinity(0, sizeof set, &set) != 0) return;
    CPU_CLR(cpu, &set);
    if (CPU_COUNT(&set)) pthread_attr_setaffinity_np(attributes, sizeof set, &set);
#else
    (void)attributes;
#endif
}

/* `work` takes its share from a common counter, so a thread that fails to start is only missed. */
void tb_run_threads(void *(*work)(void *), void *argument, int threads) {
    pthread_t helpers[MAX_THREADS];
    pthread_attr_t attributes;
    int started = 0;
    if (threads > 1 && pthread_attr_init(&attributes) == 0) {
        sigset_t all, before;
        keep_off_this_cpu(&attributes);
        sigfillset(&all); /* signals belong to the interpreter's threads */
        sigdelset(&all, SIGSEGV);
        sigdelset(&all, SIGBUS);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        while (started < TB_MIN(threads, MAX_THREADS) - 1 &&
               pthread_create(&helpers[started], &attributes, work, argument) == 0)
            started++;
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        pthread_attr_destroy(&attributes);
    }
    work(argument);
    while (started) pthread_join(helpers[--started], NULL);
}
