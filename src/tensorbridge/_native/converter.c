/* The object behind to_numpy, convert and the rest. It saves the cost of entering Python at all. */
#include "accelerator.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *function;
    PyObject *target; /* None for `convert`, which is given one */
    PyObject *dict, *weak_references;
} converter;

/* `is_lasting` says that this very `to` is likely to come again. Options that can be hashed cannot change. */
static PyObject *find_request(PyObject *to, PyObject *names, PyObject *const *values, bool is_lasting) {
    Py_ssize_t count = names ? PyTuple_GET_SIZE(names) : 0;
    index_key key = {{to, names}, -2};
    for (Py_ssize_t i = 0; i < TB_MIN(count, INDEX_PARTS - 2); i++) key.parts[2 + i] = values[i];
    bool is_indexed = is_lasting && count <= INDEX_PARTS - 2;
    PyObject *request = is_indexed ? recall(&key) : NULL;
    if (request) return request;
    PyObject *given = PyDict_New();
    for (Py_ssize_t i = 0; given && i < count; i++) {
        if (is_indexed && PyObject_Hash(values[i]) == -1) is_indexed = false, PyErr_Clear();
        if (PyDict_SetItem(given, PyTuple_GET_ITEM(names, i), values[i]) < 0) Py_CLEAR(given);
    }
    request = given ? PyObject_CallFunctionObjArgs(python.request_at, to, given, NULL) : NULL;
    Py_XDECREF(given);
    if (request && is_indexed) remember(&key, request);
    return request;
}

/* While torch.compile runs a function, it is offered every Python frame, and those of our readers are not for it. */
bool frames_are_watched(void) {
    return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault;
}

static PyObject *call_converter(PyObject *object, PyObject *const *args, size_t flags, PyObject *names) {
    converter *self = (converter *)object;
    Py_ssize_t count = PyVectorcall_NARGS(flags);
    if (count != 1 + (self->target == Py_None) || frames_are_watched() || PyList_GET_SIZE(python.observers))
        return PyObject_Vectorcall(self->function, args, flags, names);
    PyObject *to = count == 2 ? args[1] : self->target;
    bool named = PyUnicode_CheckExact(to) || PyModule_CheckExact(to);
    to = named ? Py_NewRef(to) : PyObject_CallOneArg(python.identify, to);
    PyObject *request = to ? find_request(to, names, args + count, named) : NULL;
    Py_XDECREF(to);
    PyObject *result = request ? run_request(args[0], request) : NULL;
    Py_XDECREF(request);
    return result;
}

static PyObject *new_converter(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *function, *target;
    if (!PyArg_ParseTuple(args, "OO", &function, &target)) return NULL;
    converter *self = (converter *)type->tp_alloc(type, 0);
    if (self) self->call = call_converter, self->function = Py_NewRef(function), self->target = Py_NewRef(target);
    return (PyObject *)self;
}

static int visit_converter(converter *self, visitproc visit, void *arg) {
    Py_VISIT(self->function);
    Py_VISIT(self->target);
    Py_VISIT(self->dict);
    return 0;
}

static void free_converter(converter *self) {
    PyObject_GC_UnTrack(self);
    if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
    Py_XDECREF(self->function);
    Py_XDECREF(self->target);
    Py_XDECREF(self->dict);
    Py_TYPE(self)->tp_free(self);
}

/* The rest makes it pass for the function that it wraps: it prints, binds and pickles the same way. */
static PyObject *show_converter(converter *self) { return PyObject_Repr(self->function); }

static PyObject *bind_converter(PyObject *self, PyObject *instance, PyObject *type) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static PyObject *reduce_converter(PyObject *self, PyObject *unused) { return PyObject_GetAttrString(self, "__name__"); }

PyTypeObject converter_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorbridge._Converter",
    .tp_basicsize = sizeof(converter),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = new_converter,
    .tp_dealloc = (destructor)free_converter,
    .tp_traverse = (traverseproc)visit_converter,
    .tp_repr = (reprfunc)show_converter,
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = bind_converter,
    .tp_vectorcall_offset = offsetof(converter, call),
    .tp_dictoffset = offsetof(converter, dict),
    .tp_weaklistoffset = offsetof(converter, weak_references),
    .tp_methods = (PyMethodDef[]){{"__reduce__", reduce_converter, METH_NOARGS, NULL}, {0}},
    .tp_getset = (PyGetSetDef[]){{"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL}, {0}},
};
