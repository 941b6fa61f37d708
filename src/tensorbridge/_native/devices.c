/* Arrays that are on a GPU, or on their way to one. C only tells the steps in _cuda/ where the memory is. */
#include "accelerator.h"

#define SMALL_BYTES (1 << 16)

/* (address, shape, strides), with None for the strides of C order. */
static PyObject *layout_of(const view *v) {
    PyObject *strides = is_contiguous(v, false) ? Py_NewRef(Py_None) : PyArray_IntTupleFromIntp(v->ndim, v->strides);
    return Py_BuildValue("NNN", PyLong_FromVoidPtr(v->data), PyArray_IntTupleFromIntp(v->ndim, v->shape), strides);
}

PyObject *open_download(const job *j) {
    return PyObject_CallFunction(j->recipe->open_view, "OON", j->x, j->source.owner, layout_of(&j->source));
}

static PyObject *receive(const job *j) {
    PyObject *where = layout_of(&j->source);
    PyObject *array = where ? PyObject_CallObject(j->recipe->step, where) : NULL;
    Py_XDECREF(where);
    if (!array) return NULL;
    view v = {.owner = array, .owner_matches = true, .owner_is_ours = true};
    view_of_array((PyArrayObject *)array, &v);
    Py_SETREF(array, adopt_view(j->recipe, &v));
    return array;
}

PyObject *run_device_step(const job *j, Action action) {
    const view *v = &j->source;
    if (action == ACTION_RECEIVE) return receive(j);
    npy_intp nbytes = j->recipe->send_bytes == Py_None ? 0 : PyArray_MultiplyList(v->shape, v->ndim) * v->itemsize;
    if (nbytes && nbytes < SMALL_BYTES) {
        PyObject *result = PyObject_CallFunction(j->recipe->send_bytes, "NNn", PyLong_FromVoidPtr(v->data),
                                                 PyArray_IntTupleFromIntp(v->ndim, v->shape), nbytes);
        if (result != Py_None) return result;
        Py_DECREF(result);
    }
    PyObject *value = action == ACTION_SEND ? wrap_view(v) : make_capsule(v, NUMBER(((Output *)j->recipe->output)->type_code));
    if (value) Py_SETREF(value, PyObject_CallOneArg(j->recipe->step, value));
    return value;
}

PyObject *with_owner(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "with_owner takes two arguments");
    view v = {.owner = NULL};
    bool readable = PyCapsule_IsValid(args[0], "dltensor") && read_view(NULL, args[0], &v);
    Py_XDECREF(v.owner);
    if (!readable) Py_RETURN_NONE;
    v.owner = args[1];
    return make_capsule(&v, ((dl_legacy *)PyCapsule_GetPointer(args[0], "dltensor"))->tensor.code);
}
