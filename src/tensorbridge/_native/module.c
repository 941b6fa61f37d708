/* The module's functions. */
#define TB_MODULE
#include "accelerator.h"

static PyObject *copy(PyObject *module, PyObject *args) {
    PyArrayObject *dst, *src;
    PyObject *kernel;
    int simd = 1, threads = 0, swap, cast, lanes;
    if (!PyArg_ParseTuple(args, "O!O!O!|pi", &PyArray_Type, &dst, &PyArray_Type, &src, &PyTuple_Type, &kernel, &simd,
                          &threads) ||
        !PyArg_ParseTuple(kernel, "iii", &swap, &cast, &lanes) || PyArray_FailUnlessWriteable(dst, "the destination") < 0)
        return NULL;
    if (!PyArray_SAMESHAPE(dst, src) || cast >= tb_cast_count() || threads < 0 ||
        (cast < 0 && PyArray_ITEMSIZE(dst) != PyArray_ITEMSIZE(src))) {
        PyErr_SetString(PyExc_ValueError, "the arrays and the kernel do not match");
        return NULL;
    }
    tb_job job = {.dst = PyArray_BYTES(dst), .src = PyArray_BYTES(src), .ndim = PyArray_NDIM(src),
                  .shape = PyArray_DIMS(src), .dst_strides = PyArray_STRIDES(dst), .src_strides = PyArray_STRIDES(src),
                  .dst_size = (int)PyArray_ITEMSIZE(dst), .src_size = (int)PyArray_ITEMSIZE(src),
                  .simd = simd && tb_has_simd(), .threads = threads};
    return PyBool_FromLong(run_job(&job, kernel));
}

static PyObject *find_cast(PyObject *module, PyObject *args) {
    const char *from, *to;
    int checked;
    return PyArg_ParseTuple(args, "ssp", &from, &to, &checked) ? PyLong_FromLong(tb_find_cast(from, to, checked)) : NULL;
}

static PyObject *add_dtype(PyObject *module, PyObject *args) {
    PyArray_Descr *descr;
    int code, bits;
    if (!PyArg_ParseTuple(args, "O!ii", &PyArrayDescr_Type, &descr, &code, &bits)) return NULL;
    return PyBool_FromLong(learn_dtype(code, bits, descr));
}

static PyObject *exchange_works(PyObject *module, PyObject *args) {
    PyObject *capsule;
    PyArrayObject *sample;
    if (!PyArg_ParseTuple(args, "OO!", &capsule, &PyArray_Type, &sample)) return NULL;
    const dl_exchange *table = exchange_table(capsule);
    if (!table || PyArray_NDIM(sample) != 2 || PyArray_TYPE(sample) != NPY_FLOAT32)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    view v = {.owner = (PyObject *)sample};
    view_of_array(sample, &v);
    PyObject *imported = import_by_exchange(table, &v, DL_FLOAT);
    dl_tensor back;
    bool same = imported && table->describe(imported, &back) == 0 && (char *)back.data + back.byte_offset == v.data &&
                back.device_type == DL_CPU && back.code == DL_FLOAT && back.ndim == 2 && back.strides;
    for (int d = 0; same && d < 2; d++) same = back.shape[d] == v.shape[d] && back.strides[d] * 4 == v.strides[d];
    Py_XDECREF(imported);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(same);
}

static PyObject *to_capsule(PyObject *module, PyObject *args) {
    PyArrayObject *array;
    int code;
    if (!PyArg_ParseTuple(args, "O!i", &PyArray_Type, &array, &code)) return NULL;
    if (PyArray_NDIM(array) > VIEW_AXES || PyArray_ITEMSIZE(array) < 1) Py_RETURN_NONE;
    view v = {.owner = (PyObject *)array};
    view_of_array(array, &v);
    return make_capsule(&v, code);
}

static PyObject *observe_copies(PyObject *module, PyObject *observer) {
    Py_XSETREF(copy_observer, observer == Py_None ? NULL : Py_NewRef(observer));
    Py_RETURN_NONE;
}

static PyObject *has_simd(PyObject *module, PyObject *unused) { return PyBool_FromLong(tb_has_simd()); }

static PyObject *thread_limit(PyObject *module, PyObject *unused) { return PyLong_FromLong(tb_thread_limit()); }

static PyMethodDef functions[] = {
    {"copy", copy, METH_VARARGS, "copy(dst, src, kernel, simd=True, threads=0): whether dst was filled."},
    {"find_cast", find_cast, METH_VARARGS, "find_cast(from, to, checked): the cast's number, or -1."},
    {"add_dtype", add_dtype, METH_VARARGS, "add_dtype(dtype, code, bits): name a DLPack type that NumPy lacks."},
    {"exchange_works", exchange_works, METH_VARARGS, "exchange_works(api, matrix): try a round trip."},
    {"to_capsule", to_capsule, METH_VARARGS, "to_capsule(array, type code): a legacy capsule, or None."},
    {"route_key", route_key, METH_VARARGS, "route_key(readers, x): the key of the route for x, or None."},
    {"replay_many", replay_many, METH_VARARGS, "replay_many(tables, leaves, to, options, kept types)."},
    {"flatten_plain", flatten_plain, METH_VARARGS, "flatten_plain(tree, leaf types, depth limit)."},
    {"fill_plain", fill_plain, METH_VARARGS, "fill_plain(skeleton, leaves): the tree."},
    {"observe_copies", observe_copies, METH_O, "Call observer(label, seconds, bytes) after each replayed copy."},
    {"hook_buffer", hook_buffer, METH_VARARGS, "hook_buffer(type, callback or None): whether it could."},
    {"has_simd", has_simd, METH_NOARGS, "Whether the vectorised loops run on this CPU."},
    {"thread_limit", thread_limit, METH_NOARGS, "The most threads that a copy would use now."},
    {0},
};

PyMODINIT_FUNC PyInit__accelerator(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_accelerator", .m_size = -1, .m_methods = functions};
    import_array();
    PyObject *module = init_views() && init_replay() ? PyModule_Create(&definition) : NULL;
    if (module && PyModule_AddObjectRef(module, "Converter", (PyObject *)&converter_type) < 0) Py_CLEAR(module);
    return module;
}
