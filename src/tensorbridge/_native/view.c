/* Reading a source's layout, and the facts about it that a cached route depends on. */
#include "accelerator.h"

#define WARN_ON_WRITE (1u << 31) /* NumPy's private flag on the views from broadcast_arrays */

/* By DLPack type code, then by log2 of the item size. */
static PyArray_Descr *dtypes[DL_CODES][5];

static PyArray_Descr **dtype_slot(int code, npy_intp size) {
    bool known = code >= 0 && code < DL_CODES && size > 0 && size <= 16 && !(size & (size - 1));
    return known ? &dtypes[code][__builtin_ctz((unsigned)size)] : NULL;
}

bool learn_dtype(int code, int bits, PyArray_Descr *descr) {
    PyArray_Descr **slot = dtype_slot(code, bits / 8);
    if (slot && !*slot) *slot = (PyArray_Descr *)Py_NewRef(descr);
    return slot != NULL;
}

bool init_views(void) {
    static const int standard[][2] = {
        {DL_BOOL, NPY_BOOL},     {DL_INT, NPY_INT8},      {DL_INT, NPY_INT16},         {DL_INT, NPY_INT32},
        {DL_INT, NPY_INT64},     {DL_UINT, NPY_UINT8},    {DL_UINT, NPY_UINT16},       {DL_UINT, NPY_UINT32},
        {DL_UINT, NPY_UINT64},   {DL_FLOAT, NPY_FLOAT16}, {DL_FLOAT, NPY_FLOAT32},     {DL_FLOAT, NPY_FLOAT64},
        {DL_COMPLEX, NPY_COMPLEX64}, {DL_COMPLEX, NPY_COMPLEX128},
    };
    for (size_t i = 0; i < sizeof standard / sizeof *standard; i++) {
        PyArray_Descr *descr = PyArray_DescrFromType(standard[i][1]);
        if (!descr) return false;
        learn_dtype(standard[i][0], 8 * (int)PyDataType_ELSIZE(descr), descr);
        Py_DECREF(descr);
    }
    return PyType_Ready(&lease_type) == 0;
}

static PyObject *ask(PyObject *probe, PyObject *x) {
    if (!x) return PyObject_CallNoArgs(probe);
    PyTypeObject *kind = Py_TYPE(probe);
    if (kind == &PyMethodDescr_Type && PyObject_TypeCheck(x, PyDescr_TYPE(probe))) {
        PyMethodDef *method = ((PyMethodDescrObject *)probe)->d_method;
        if (method->ml_flags == METH_NOARGS) return method->ml_meth(x, NULL);
    }
    return kind->tp_descr_set ? kind->tp_descr_get(probe, x, (PyObject *)Py_TYPE(x)) : PyObject_CallOneArg(probe, x);
}

static bool answers(PyObject *probe, PyObject *x, PyObject *expected) {
    PyObject *answer = ask(probe, x);
    bool same = answer && (answer == expected || PyObject_RichCompareBool(answer, expected, Py_EQ) == 1);
    Py_XDECREF(answer);
    return same;
}

bool guards_hold(PyObject *guards, PyObject *x) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(guards); i++)
        if (!answers(FIELD(FIELD(guards, i), 0), x, FIELD(FIELD(guards, i), 1))) return false;
    return true;
}

void view_of_array(PyArrayObject *array, view *v) {
    v->data = PyArray_BYTES(array);
    v->ndim = PyArray_NDIM(array);
    v->descr = PyArray_DESCR(array);
    v->itemsize = PyArray_ITEMSIZE(array);
    v->writable = (PyArray_FLAGS(array) & (NPY_ARRAY_WRITEABLE | WARN_ON_WRITE)) == NPY_ARRAY_WRITEABLE;
    for (int d = 0; d < v->ndim; d++) v->shape[d] = PyArray_DIM(array, d), v->strides[d] = PyArray_STRIDE(array, d);
}

/* Steals `array`, which may be NULL. */
static bool take_array(PyObject *array, view *v) {
    if (!array || !PyArray_CheckExact(array) || PyArray_NDIM((PyArrayObject *)array) > VIEW_AXES) {
        Py_XDECREF(array);
        return false;
    }
    view_of_array((PyArrayObject *)array, v);
    v->owner = array;
    v->owner_matches = Py_REFCNT(array) == 1;
    return true;
}

/* Holds a buffer. It is a memoryview without the features, at a third of the cost. */
typedef struct { PyObject_HEAD Py_buffer buffer; } lease;

static void release_lease(PyObject *self) {
    PyBuffer_Release(&((lease *)self)->buffer);
    PyObject_Free(self);
}

PyTypeObject lease_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorbridge._Lease",
    .tp_basicsize = sizeof(lease),
    .tp_dealloc = release_lease,
    .tp_flags = Py_TPFLAGS_DEFAULT,
};

static int format_code(const char *format) {
    if (*format == '=' || *format == '@') format++;
    if (format[0] == 'Z') return DL_COMPLEX;
    if (!format[0] || format[1]) return -1;
    return strchr("efd", *format) ? DL_FLOAT : strchr("bhilq", *format) ? DL_INT
           : strchr("BHILQ", *format) ? DL_UINT : *format == '?' ? DL_BOOL : -1;
}

static bool set_layout(view *v, int code, npy_intp itemsize, int ndim, const int64_t *shape,
                       const int64_t *strides, npy_intp unit) {
    PyArray_Descr **slot = dtype_slot(code, itemsize);
    if (!slot || !*slot || ndim > VIEW_AXES) return false;
    v->descr = *slot, v->itemsize = itemsize, v->ndim = ndim;
    for (npy_intp d = ndim - 1, dense = itemsize; d >= 0; dense *= shape[d--])
        v->shape[d] = shape[d], v->strides[d] = strides ? strides[d] * unit : dense;
    return true;
}

_Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "the accelerator is for 64-bit platforms");

static bool read_buffer(PyObject *x, view *v) {
    lease *held = PyObject_New(lease, &lease_type);
    if (!held) return false;
    Py_buffer *buffer = &held->buffer;
    if (PyObject_GetBuffer(x, buffer, PyBUF_RECORDS_RO) < 0) {
        PyObject_Free(held);
        return false;
    }
    v->owner = (PyObject *)held, v->data = buffer->buf, v->writable = !buffer->readonly;
    return buffer->format && set_layout(v, format_code(buffer->format), buffer->itemsize, buffer->ndim,
                                        (int64_t *)buffer->shape, (int64_t *)buffer->strides, 1);
}

const dl_exchange *exchange_table(PyObject *capsule) {
    static PyObject *last;
    static const dl_exchange *last_table;
    if (capsule == last) return last_table;
    const dl_exchange *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!table || table->major != 1 || !table->describe || !table->import_managed) return NULL;
    Py_XSETREF(last, Py_NewRef(capsule));
    return last_table = table;
}

static bool read_exchange(PyObject *exchange, PyObject *x, view *v) {
    const dl_exchange *table = exchange_table(FIELD(exchange, EXCHANGE_API));
    dl_tensor tensor;
    if (!table || table->describe(x, &tensor) != 0 || tensor.device_type != DL_CPU || tensor.lanes != 1 ||
        !set_layout(v, tensor.code, tensor.bits / 8, tensor.ndim, tensor.shape, tensor.strides, tensor.bits / 8))
        return false;
    v->data = (char *)tensor.data + tensor.byte_offset, v->writable = true;
    if ((uintptr_t)v->data >> 40) return true;
    /* Low enough to be a null pointer plus the offset, which is what a freed storage gives. */
    PyObject *offset = ask(FIELD(exchange, EXCHANGE_OFFSET), x);
    Py_ssize_t elements = offset ? PyLong_AsSsize_t(offset) : -1;
    Py_XDECREF(offset);
    return elements >= 0 && (intptr_t)v->data != elements * v->itemsize;
}

static bool refers_to(PyObject *reference, PyObject *x) {
#if PY_VERSION_HEX >= 0x030d0000
    PyObject *referent = NULL;
    bool same = PyWeakref_GetRef(reference, &referent) == 1 && referent == x;
    Py_XDECREF(referent);
    return same;
#else
    return PyWeakref_GET_OBJECT(reference) == x;
#endif
}

/* Guards that stay true of an array once they are true, such as being finished, are asked only once. */
static bool settled_guards_hold(PyObject *guards, PyObject *x) {
    static PyObject *settled[1 << 12]; /* weak references, by address */
    PyObject **slot = &settled[(uintptr_t)x * 0x9e3779b97f4a7c15u >> 52];
    if (*slot && refers_to(*slot, x)) return true;
    if (!guards_hold(guards, x)) return false;
    Py_XSETREF(*slot, PyWeakref_NewRef(x, NULL));
    return *slot != NULL;
}

bool read_view(PyObject *reader, PyObject *x, view *v) {
    v->owner = NULL, v->owner_matches = false;
    bool settles = FIELD(reader, READER_SETTLES) == Py_True;
    if (!(settles ? settled_guards_hold : guards_hold)(FIELD(reader, READER_GUARDS), x)) return false;
    bool read;
    switch (NUMBER(reader, READER_KIND)) {
    case READ_ARRAY: read = take_array(Py_NewRef(x), v); break;
    case READ_CALL: read = take_array(ask(FIELD(reader, READER_EXPORT), x), v); break;
    case READ_BUFFER: read = read_buffer(x, v); break;
    default: read = read_exchange(FIELD(reader, READER_EXCHANGE), x, v);
    }
    if (!read) Py_CLEAR(v->owner);
    return read;
}

/* Whether the bytes that were only looked at are the values, with no lazy operation pending. */
bool memory_is_values(PyObject *reader, PyObject *x, const view *v) {
    if (v->owner) return true;
    PyObject *exchange = FIELD(reader, READER_EXCHANGE);
    return guards_hold(FIELD(exchange, EXCHANGE_GUARDS), x) &&
           (!PyDataType_ISCOMPLEX(v->descr) || guards_hold(FIELD(exchange, EXCHANGE_COMPLEX_GUARDS), x));
}

/* Gives the view an owner. A storage that can no longer move is one, at half the cost of exporting.
 * Asking is wasted on a tensor that was never exported, so after one of those we stop asking for a while. */
bool hold_view(PyObject *reader, PyObject *x, view *v) {
    static int exports_before_asking;
    if (v->owner) return true;
    if (exports_before_asking) {
        exports_before_asking--;
    } else {
        PyObject *exchange = FIELD(reader, READER_EXCHANGE), *storage = ask(FIELD(exchange, EXCHANGE_STORAGE), x);
        if (!storage) return false;
        bool fixed = answers(FIELD(exchange, EXCHANGE_MOVABLE), storage, Py_False);
        if (fixed && memory_is_values(reader, x, v)) {
            v->owner = storage;
            return true;
        }
        Py_DECREF(storage);
        if (fixed || PyErr_Occurred()) return false;
        exports_before_asking = 32;
    }
    char *data = v->data;
    PyObject *export = FIELD(FIELD(reader, READER_EXCHANGE), EXCHANGE_STANDARD_EXPORT);
    if (export == Py_None || PyDataType_ISUSERDEF(v->descr)) export = FIELD(reader, READER_EXPORT);
    return take_array(PyObject_CallOneArg(export, x), v) && v->data == data;
}

static bool is_dense(const view *v, const int *inner_first) {
    npy_intp expected = v->itemsize;
    for (int i = 0; i < v->ndim; expected *= v->shape[inner_first[i++]])
        if (v->shape[inner_first[i]] != 1 && v->strides[inner_first[i]] != expected) return false;
    return true;
}

bool is_contiguous(const view *v, bool fortran) {
    int axes[VIEW_AXES];
    for (int d = 0; d < v->ndim; d++) axes[d] = fortran ? d : v->ndim - 1 - d;
    return is_dense(v, axes);
}

/* Axes from innermost to outermost: the reverse of _layout.memory_order. */
void memory_order(const view *v, int *axes) {
    bool broadcast = false;
    for (int d = 0; d < v->ndim; d++) broadcast |= v->shape[d] > 1 && v->strides[d] == 0;
    for (int i = 0; i < v->ndim; i++) {
        int axis = v->ndim - 1 - i, at = i;
        for (; !broadcast && at && labs(v->strides[axes[at - 1]]) > labs(v->strides[axis]); at--)
            axes[at] = axes[at - 1];
        axes[at] = axis;
    }
}

/* Everything about a view that the planner can look at, as one number. -1: too odd to cache. */
long facts_of(const view *v) {
    npy_intp size = v->itemsize, strides = 0;
    int long_axes = 0, axes[VIEW_AXES];
    if (size <= 0 || (size & (size - 1))) return -1;
    for (int d = 0; d < v->ndim; d++) {
        if (v->shape[d] == 0) return -1;
        if (v->shape[d] > 1) strides |= v->strides[d], long_axes++;
    }
    bool c = is_contiguous(v, false), f = c ? long_axes < 2 : is_contiguous(v, true), dense = c || f;
    if (!dense) memory_order(v, axes), dense = is_dense(v, axes);
    const bool facts[] = {
        v->writable, c, f, dense, long_axes > 1, strides < 0, strides & (size - 1),
        (uintptr_t)v->data & (size - 1), (uintptr_t)v->data & 63, PyArray_ISNBO(v->descr->byteorder),
    };
    long key = v->descr->type_num;
    for (size_t i = 0; i < sizeof facts; i++) key = key << 1 | facts[i];
    return v->descr->type_num < 0 ? -1 : key;
}
