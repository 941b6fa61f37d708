/* The two copies of _cuda/_driver.py, without the cost of ctypes. We never link against CUDA. */
#include "accelerator.h"

enum { LEGACY_STREAM = 1, PER_THREAD_STREAM = 2, LEAVE_TO_PYTHON = -2, MOST_ARGUMENTS = 7 };

static struct {
    int (*current_device)(int *number);
    int (*is_capturing)(uint64_t stream, int *state);
    int (*copy_up)(uint64_t to, uint64_t from, size_t nbytes, uint64_t stream);
    int (*copy_down)(uint64_t to, uint64_t from, size_t nbytes, uint64_t stream);
    int (*record)(uint64_t event, uint64_t stream);
    int (*synchronize)(uint64_t stream);
} cuda;

PyObject *connect_driver(PyObject *module, PyObject *args) {
    unsigned long long at[6];
    _Static_assert(sizeof at == sizeof cuda, "one address for each function");
    if (!PyArg_ParseTuple(args, "KKKKKK", at, at + 1, at + 2, at + 3, at + 4, at + 5)) return NULL;
    memcpy(&cuda, at, sizeof cuda);
    Py_RETURN_NONE;
}

static bool is_current(uint64_t number) {
    int current;
    return cuda.current_device && !cuda.current_device(&current) && current == (int)number;
}

static int run_up(const uint64_t *arguments) {
    enum { GPU, STREAM, ADDRESS, STAGED, NBYTES, EVENT, SOURCE };
    uint64_t stream = arguments[STREAM];
    if (!is_current(arguments[GPU])) return LEAVE_TO_PYTHON;
    if (arguments[SOURCE]) memcpy((void *)arguments[STAGED], (void *)arguments[SOURCE], arguments[NBYTES]);
    int status = cuda.copy_up(arguments[ADDRESS], arguments[STAGED], arguments[NBYTES], stream);
    return status ? status : cuda.record(arguments[EVENT], stream == PER_THREAD_STREAM ? LEGACY_STREAM : stream);
}

static int run_down(const uint64_t *arguments) {
    enum { GPU, STREAM, HOST, ADDRESS, NBYTES, WAITS };
    uint64_t stream = arguments[STREAM];
    int state;
    if (!is_current(arguments[GPU])) return LEAVE_TO_PYTHON;
    if (stream != LEGACY_STREAM && (cuda.is_capturing(stream, &state) || state)) return LEAVE_TO_PYTHON; /* to say why */
    int status = cuda.copy_down(arguments[HOST], arguments[ADDRESS], arguments[NBYTES], stream);
    return status || !arguments[WAITS] ? status : cuda.synchronize(stream);
}

static PyObject *call(int (*run)(const uint64_t *), int expected, PyObject *const *args, Py_ssize_t count) {
    uint64_t arguments[MOST_ARGUMENTS];
    int status;
    if (count != expected) return PyErr_Format(PyExc_TypeError, "this copy takes %d numbers", expected);
    for (int i = 0; i < expected; i++)
        if ((arguments[i] = PyLong_AsUnsignedLongLongMask(args[i])) == UINT64_MAX && PyErr_Occurred()) return NULL;
    Py_BEGIN_ALLOW_THREADS
    status = run(arguments);
    Py_END_ALLOW_THREADS
    return status == LEAVE_TO_PYTHON ? Py_NewRef(Py_None) : PyLong_FromLong(status);
}

PyObject *copy_up(PyObject *module, PyObject *const *args, Py_ssize_t count) { return call(run_up, 7, args, count); }
PyObject *copy_down(PyObject *module, PyObject *const *args, Py_ssize_t count) { return call(run_down, 6, args, count); }
