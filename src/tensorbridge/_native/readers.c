/* Twins of the commonest fast readers. Each takes the Python reader, and leaves to it whatever is unusual. */
#include "accelerator.h"

#define EXACT_INTEGERS (1LL << 53) /* float64 holds every integer up to here */

enum { BOOLS = 1, INTS = 2, LARGE_INTS = 4, FLOATS = 8, OTHERS = 16 };

static bool is_row(PyObject *x) { return PyList_CheckExact(x) || PyTuple_CheckExact(x); }

static int kind_of(PyObject *x, long long *integer) {
    int overflow = 0;
    if (PyFloat_CheckExact(x)) return FLOATS;
    if (!PyLong_CheckExact(x) && !PyBool_Check(x)) return OTHERS;
    *integer = PyLong_AsLongLongAndOverflow(x, &overflow);
    return overflow ? OTHERS : PyBool_Check(x) ? BOOLS
            : *integer < -EXACT_INTEGERS || *integer > EXACT_INTEGERS ? LARGE_INTS : INTS;
}

/* Fills `shape` from the first row at each depth, and returns the number of axes. */
static int measure(PyObject *x, npy_intp *shape, int ndim) {
    if (ndim == VIEW_AXES || !is_row(x) || !(shape[ndim] = Py_SIZE(x))) return ndim;
    PyObject *first = hold_item(x, 0);
    if (first) ndim = measure(first, shape, ndim + 1);
    drop_item(first);
    return ndim;
}

/* The kinds of number in `x`. With `*out`, it also writes them as `type`. */
static int walk(PyObject *x, const npy_intp *shape, int ndim, int type, char **out) {
    if (ndim) {
        int kinds = is_row(x) && Py_SIZE(x) == *shape ? 0 : OTHERS;
        for (npy_intp i = 0; i < *shape && !(kinds & OTHERS); i++) {
            PyObject *item = hold_item(x, i);
            kinds |= item ? walk(item, shape + 1, ndim - 1, type, out) : OTHERS;
            drop_item(item);
        }
        return kinds;
    }
    long long integer = 0;
    int kind = kind_of(x, &integer);
    if (!out) return kind;
    if (type == NPY_BOOL) *(*out)++ = integer != 0;
    else if (type == NPY_INT64) *(int64_t *)*out = integer, *out += 8;
    else *(double *)*out = kind == FLOATS ? PyFloat_AS_DOUBLE(x) : (double)integer, *out += 8;
    return kind;
}

/* read_numbers(otherwise, x): for a number, or a regular nested list of them, what np.array would build. */
PyObject *read_numbers(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "read_numbers takes two arguments");
    npy_intp shape[VIEW_AXES];
    int ndim = measure(args[1], shape, 0);
    int kinds = walk(args[1], shape, ndim, 0, NULL);
    if (kinds & OTHERS || (kinds & FLOATS && kinds & LARGE_INTS)) return PyObject_CallOneArg(args[0], args[1]);
    int type = kinds & FLOATS ? NPY_FLOAT64 : kinds == BOOLS ? NPY_BOOL : NPY_INT64;
    PyObject *array = PyArray_SimpleNew(ndim, shape, type), *fast_read = NULL;
    char *out = array ? PyArray_BYTES((PyArrayObject *)array) : NULL;
    bool unchanged = array && walk(args[1], shape, ndim, type, &out) == kinds;
    if (array) fast_read = unchanged ? PyTuple_Pack(2, built_access, array) : PyObject_CallOneArg(args[0], args[1]);
    Py_XDECREF(array);
    return fast_read;
}

/* read_checked(otherwise, checks, access, get_memory, x). A check is a question and the set of answers that pass. */
PyObject *read_checked(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 5 || !PyTuple_Check(args[1])) return PyErr_Format(PyExc_TypeError, "wrong arguments to read_checked");
    PyObject *checks = args[1], *x = args[4];
    bool passes = true;
    for (Py_ssize_t i = 0; passes && i < PyTuple_GET_SIZE(checks); i++) {
        PyObject *check = PyTuple_GET_ITEM(checks, i), *answer = call_on(PyTuple_GET_ITEM(check, 0), x);
        passes = answer && PySet_Contains(PyTuple_GET_ITEM(check, 1), answer) == 1;
        Py_XDECREF(answer);
    }
    PyObject *memory = !passes ? NULL : args[3] == Py_None ? Py_NewRef(x) : call_on(args[3], x);
    bool readable = memory && (memory == x || PyMemoryView_Check(memory) || PyArray_CheckExact(memory));
    PyObject *fast_read = readable ? PyTuple_Pack(2, args[2], memory) : NULL;
    Py_XDECREF(memory);
    return fast_read || !clear_error_for_fallback() ? fast_read : PyObject_CallOneArg(args[0], x);
}
