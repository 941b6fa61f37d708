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
                  .simd = simd && tb_cpu.has_vectors, .threads = threads};
    return PyBool_FromLong(run_kernel(&job, (Kernel *)kernel));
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

static PyObject *try_exchange(PyObject *module, PyObject *args) {
    PyObject *capsule;
    PyArrayObject *sample;
    if (!PyArg_ParseTuple(args, "OO!", &capsule, &PyArray_Type, &sample)) return NULL;
    dl_exchange *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!table) return NULL;
    if (table->major != 1 || !table->describe || !table->import_managed) Py_RETURN_NONE;
    if (PyArray_NDIM(sample) != 2 || PyArray_TYPE(sample) != NPY_FLOAT32) Py_RETURN_NONE;
    view v = {.owner = (PyObject *)sample};
    view_of_array(sample, &v);
    PyObject *imported = import_by_exchange(table, &v, DL_FLOAT);
    dl_tensor back;
    bool same = imported && table->describe(imported, &back) == 0 && (char *)back.data + back.byte_offset == v.data &&
                back.device_type == DL_CPU && back.code == DL_FLOAT && back.ndim == 2 && back.strides;
    for (int d = 0; same && d < 2; d++) same = back.shape[d] == v.shape[d] && back.strides[d] * 4 == v.strides[d];
    Py_XDECREF(imported);
    return PyErr_Occurred() ? NULL : same ? PyLong_FromVoidPtr(table) : Py_NewRef(Py_None);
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

static PyObject *peek(PyObject *module, PyObject *args) {
    Exchange *exchange;
    PyObject *tensor, *array = NULL;
    view v;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &exchange, &tensor)) return NULL;
    if (read_view(exchange, tensor, &v) && v.data && !v.gpu && memory_is_values(exchange, tensor, &v)) array = wrap_view(&v);
    Py_XDECREF(v.owner);
    return array || !clear_error_for_fallback() ? array : Py_NewRef(Py_None);
}

static PyObject *address_of(PyObject *module, PyObject *array) {
    if (!PyArray_Check(array)) return PyErr_Format(PyExc_TypeError, "%R is not a NumPy array", Py_TYPE(array));
    return PyLong_FromVoidPtr(PyArray_DATA((PyArrayObject *)array));
}

static PyObject *is_writable(PyObject *module, PyObject *array) {
    if (!PyArray_Check(array)) return PyErr_Format(PyExc_TypeError, "%R is not a NumPy array", Py_TYPE(array));
    return PyBool_FromLong(may_write((PyArrayObject *)array));
}

static PyObject *show_call(PyObject *module, PyObject *function) {
    if (PyDict_SetItemString(converter_type.tp_dict, "__call__", function) < 0) return NULL;
    PyType_Modified(&converter_type);
    Py_RETURN_NONE;
}

static PyObject *are_frames_watched(PyObject *module, PyObject *unused) { return PyBool_FromLong(frames_are_watched()); }

static PyObject *vectors(PyObject *module, PyObject *unused) {
#ifdef TB_VECTORS
    if (tb_cpu.has_vectors) return PyUnicode_FromString(TB_VECTORS);
#endif
    Py_RETURN_NONE;
}

static PyObject *thread_limit(PyObject *module, PyObject *unused) { return PyLong_FromLong(tb_thread_limit()); }

#define FAST(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL

static PyMethodDef functions[] = {
    {"copy", copy, METH_VARARGS, "copy(dst, src, kernel, simd=True, threads=0): whether dst was filled."},
    {"find_cast", find_cast, METH_VARARGS, "find_cast(from, to, checked): the cast's number, or -1."},
    {"add_dtype", add_dtype, METH_VARARGS, "add_dtype(dtype, code, bits): name a DLPack type that NumPy lacks."},
    {"try_exchange", try_exchange, METH_VARARGS, "try_exchange(api, matrix): its address, if a round trip works."},
    {"to_capsule", to_capsule, METH_VARARGS, "to_capsule(array, type code): a legacy capsule, or None."},
    {"peek", peek, METH_VARARGS, "peek(exchange, tensor): a view that leaves the storage unlocked, or None."},
    {"forget", forget, METH_NOARGS, "Empty the index over the cache."},
    {"read_checked", FAST(read_checked), "A fast reader that is a list of checks, given the one to fall back on."},
    {"read_numbers", FAST(read_numbers), "The fast reader of literals, given the one to fall back on."},
    {"address_of", address_of, METH_O, "Where a NumPy array's data starts."},
    {"is_writable", is_writable, METH_O, "As _memory._is_writable."},
    {"connect", connect_engine, METH_VARARGS, "Hand over the cache, and the executor's Python half."},
    {"convert", FAST(convert), "As _executor._convert."},
    {"start", FAST(start), "As _executor._start."},
    {"with_owner", FAST(with_owner), "with_owner(capsule, owner): the same CUDA tensor, held by owner; or None."},
    {"connect_driver", connect_driver, METH_VARARGS, "Hand over the addresses of the CUDA driver's functions."},
    {"copy_up", FAST(copy_up), "As _driver.copy_up. It gives CUDA's status, or None if the device is not current."},
    {"copy_down", FAST(copy_down), "The same, for _driver.copy_down."},
    {"show_call", show_call, METH_O, "Set what Converter.__call__ looks like, without changing what a call does."},
    {"frames_are_watched", are_frames_watched, METH_NOARGS, "Whether something has hooked the running of frames."},
    {"flatten_plain", flatten_plain, METH_VARARGS, "flatten_plain(tree, leaf types, openers, depth limit)."},
    {"fill_plain", fill_plain, METH_VARARGS, "fill_plain(skeleton, leaves): the tree."},
    {"hook_buffer", hook_buffer, METH_VARARGS, "hook_buffer(type, callback or None): whether it could."},
    {"vectors", vectors, METH_NOARGS, "The vector instructions that the copy uses on this CPU, or None."},
    {"thread_limit", thread_limit, METH_NOARGS, "The most threads that a copy would use now."},
    {0},
};

#define SPELLING(name) #name, name##_spelling

static bool add_declarations(PyObject *module) {
    PyObject *all = Py_BuildValue("{ssssssssssssssss}", SPELLING(Leaf), SPELLING(Action), SPELLING(Exchange),
            SPELLING(NativeReader), SPELLING(Kernel), SPELLING(Output), SPELLING(Adopter), SPELLING(NativeRecipe));
    bool added = all && PyModule_AddObjectRef(module, "declarations", all) == 0;
    Py_XDECREF(all);
    return added;
}

PyMODINIT_FUNC PyInit__accelerator(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_accelerator", .m_size = -1,
            .m_methods = functions};
    import_array();
    tb_detect_cpu();
    tb_init_threads();
    PyObject *module = init_views() && PyType_Ready(&converter_type) == 0 ? PyModule_Create(&definition) : NULL;
    if (module && !add_declarations(module)) Py_CLEAR(module);
    if (module && PyModule_AddObjectRef(module, "Converter", (PyObject *)&converter_type) < 0) Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0) Py_CLEAR(module);
#endif
    return module;
}
