/* Reading a source's layout, and its class. */
#include "accelerator.h"

#define WARN_ON_WRITE (1u << 31) /* NumPy's private flag on the views from broadcast_arrays */

PyObject *writable_access, *built_access;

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
    return (writable_access = PyUnicode_InternFromString("writable")) && (built_access = PyUnicode_InternFromString("built"));
}

/* `function` may also be a descriptor of an attribute. */
PyObject *call_on(PyObject *function, PyObject *x) {
    PyTypeObject *kind = Py_TYPE(function);
    if (kind == &PyMethodDescr_Type && PyObject_TypeCheck(x, PyDescr_TYPE(function))) {
        PyMethodDef *method = ((PyMethodDescrObject *)function)->d_method;
        if (method->ml_flags == METH_NOARGS) return method->ml_meth(x, NULL);
    }
    return kind->tp_descr_set ? kind->tp_descr_get(function, x, (PyObject *)Py_TYPE(x)) : PyObject_CallOneArg(function, x);
}

int ask(PyObject *question, PyObject *x) {
    PyObject *answer = call_on(question, x);
    int truth = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return truth;
}

static Py_ssize_t ask_number(PyObject *question, PyObject *x) {
    PyObject *answer = call_on(question, x);
    Py_ssize_t number = answer ? PyLong_AsSsize_t(answer) : -1;
    Py_XDECREF(answer);
    return number;
}

bool may_write(PyArrayObject *array) {
    return (PyArray_FLAGS(array) & (NPY_ARRAY_WRITEABLE | WARN_ON_WRITE)) == NPY_ARRAY_WRITEABLE;
}

void view_of_array(PyArrayObject *array, view *v) {
    v->data = PyArray_BYTES(array);
    v->ndim = PyArray_NDIM(array);
    v->gpu = 0;
    v->descr = PyArray_DESCR(array);
    v->itemsize = PyArray_ITEMSIZE(array);
    v->writable = may_write(array);
    for (int d = 0; d < v->ndim; d++) v->shape[d] = PyArray_DIM(array, d), v->strides[d] = PyArray_STRIDE(array, d);
}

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

static bool read_buffer(PyObject *memory, view *v) {
    /* A memoryview of our own, which nobody else can release. */
    if (!(v->owner = has_one_holder(memory) ? Py_NewRef(memory) : PyMemoryView_FromObject(memory))) return false;
    const Py_buffer *buffer = PyMemoryView_GET_BUFFER(v->owner);
    v->data = buffer->buf, v->writable = !buffer->readonly;
    return buffer->format && !buffer->suboffsets &&
           set_layout(v, format_code(buffer->format), buffer->itemsize, buffer->ndim, (int64_t *)buffer->shape,
                      (int64_t *)buffer->strides, 1);
}

static bool read_tensor(const dl_tensor *tensor, view *v) {
    bool on_gpu = tensor->device_type == DL_CUDA;
    v->data = (char *)((uintptr_t)tensor->data + tensor->byte_offset), v->writable = true;
    v->gpu = on_gpu ? tensor->device_id + 1 : 0;
    return (on_gpu || tensor->device_type == DL_CPU) && tensor->lanes == 1 &&
           set_layout(v, tensor->code, tensor->bits / 8, tensor->ndim, tensor->shape, tensor->strides, tensor->bits / 8);
}

/* The capsule is never consumed: it is the owner. */
static bool read_capsule(PyObject *capsule, view *v) {
    dl_legacy *managed = PyCapsule_GetPointer(capsule, "dltensor");
    v->owner = Py_NewRef(capsule);
    return managed && read_tensor(&managed->tensor, v) && v->gpu;
}

/* The storage is held before the layout is read, and must contain it: it may have shrunk, or been replaced. */
static bool read_exchange(const Exchange *exchange, PyObject *x, view *v) {
    const dl_exchange *table = PyLong_AsVoidPtr(exchange->api);
    dl_tensor tensor;
    if (!(v->owner = call_on(exchange->storage, x)) || table->describe(x, &tensor) != 0 || !read_tensor(&tensor, v))
        return false;
    intptr_t first = (intptr_t)v->data, reach = v->itemsize;
    for (int d = 0; d < v->ndim; d++) {
        if (!v->shape[d]) return true;
        reach += (v->shape[d] - 1) * v->strides[d];
    }
    intptr_t start = ask_number(exchange->start, v->owner);
    return start > 0 && first >= start && first - start + reach <= ask_number(exchange->nbytes, v->owner);
}

/* Whatever the result, `v->owner` is the caller's to release. */
bool read_view(const Exchange *exchange, PyObject *memory, view *v) {
    v->owner = NULL, v->gpu = 0, v->owner_matches = v->owner_is_ours = false;
    if (exchange) return read_exchange(exchange, memory, v);
    if (PyMemoryView_Check(memory)) return read_buffer(memory, v);
    if (PyCapsule_CheckExact(memory)) return read_capsule(memory, v);
    if (!PyArray_Check(memory) || PyArray_NDIM((PyArrayObject *)memory) > VIEW_AXES) return false;
    view_of_array((PyArrayObject *)memory, v);
    v->owner_matches = PyArray_CheckExact(memory), v->owner_is_ours = has_one_holder(memory);
    v->owner = Py_NewRef(memory);
    return true;
}

/* Whether the bytes are the values, with no lazy operation pending. */
bool memory_is_values(const Exchange *exchange, PyObject *memory, const view *v) {
    if (!exchange) return true;
    if (ask(exchange->is_negated, memory)) return false;
    return !PyDataType_ISCOMPLEX(v->descr) || !ask(exchange->is_conjugated, memory);
}

/* Makes sure that the owner can never move the memory, which a view that outlives the call needs. */
bool lock_view(const Exchange *exchange, PyObject *access, PyObject *memory, view *v) {
    int resizable = exchange ? ask(exchange->resizable, v->owner) : 0;
    if (resizable <= 0) return !resizable && memory_is_values(exchange, memory, v);
    PyObject *lock = PyDataType_ISUSERDEF(v->descr) ? exchange->lock_extended
                     : access == writable_access ? exchange->lock : exchange->lock_detached;
    PyObject *array = PyObject_CallOneArg(lock, memory);
    PyArrayObject *locked = array && PyArray_CheckExact(array) ? (PyArrayObject *)array : NULL;
    bool same = locked && PyArray_BYTES(locked) == v->data && PyArray_NDIM(locked) == v->ndim;
    for (int d = 0; same && d < v->ndim; d++)
        same = PyArray_DIM(locked, d) == v->shape[d] && (v->shape[d] == 1 || PyArray_STRIDE(locked, d) == v->strides[d]);
    if (!same) {
        Py_XDECREF(array);
        return false;
    }
    view_of_array(locked, v);
    Py_SETREF(v->owner, array);
    return v->owner_matches = v->owner_is_ours = true;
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
        for (; !broadcast && at && magnitude(v->strides[axes[at - 1]]) > magnitude(v->strides[axis]); at--)
            axes[at] = axes[at - 1];
        axes[at] = axis;
    }
}

static bool is_off(const char *address, uintptr_t unit) {
    return unit & (unit - 1) ? (uintptr_t)address % unit : (uintptr_t)address & (unit - 1);
}

/* As _facts.layout_class. */
long layout_class(const view *v, long alignment) {
    enum { EMPTY = 1, ROW_MAJOR = 2, COLUMN_MAJOR = 4, DENSE = 8, SEVERAL_AXES = 16, REVERSED = 32, PARTIAL_STRIDES = 64,
           SPLIT_ITEMS = 128, OFF_BOUNDARY = 256 };
    npy_intp size = TB_MAX(v->itemsize, 1);
    int long_axes = 0, axes[VIEW_AXES];
    for (int d = 0; d < v->ndim; d++) {
        if (v->shape[d] == 0) return EMPTY | ROW_MAJOR | COLUMN_MAJOR | DENSE;
        long_axes += v->shape[d] > 1;
    }
    long flags = (long_axes > 1 ? SEVERAL_AXES : 0) | (is_off(v->data, size) ? SPLIT_ITEMS : 0) |
                 (is_off(v->data, alignment) ? OFF_BOUNDARY : 0);
    if (is_contiguous(v, false)) return flags | ROW_MAJOR | DENSE | (long_axes > 1 ? 0 : COLUMN_MAJOR);
    if (is_contiguous(v, true)) return flags | COLUMN_MAJOR | DENSE;
    memory_order(v, axes);
    if (is_dense(v, axes)) return flags | DENSE;
    for (int d = 0; d < v->ndim; d++)
        if (v->shape[d] > 1) flags |= (v->strides[d] < 0 ? REVERSED : 0) | (v->strides[d] % size ? PARTIAL_STRIDES : 0);
    return flags;
}
