/* Flattens trees whose containers and leaves are all of known types. Any other is left to Python. */
#include "accelerator.h"

typedef struct {
    PyObject *leaves;
    PyObject *leaf_types, *openers, *shared; /* NULL when filling */
    Py_ssize_t next;
    long limit, height;
} walk;

/* NULL without an exception: the tree is not plain. */
static PyObject *map_leaf(walk *w, PyObject *x) {
    if (!w->leaf_types) return Py_XNewRef(PyList_GetItem(w->leaves, w->next++));
    if (PySet_Contains(w->leaf_types, (PyObject *)Py_TYPE(x)) != 1) return NULL;
    return PyList_Append(w->leaves, x) == 0 ? Py_NewRef(Py_None) : NULL;
}

static bool is_first_sight(walk *w, PyObject *x) {
    Py_ssize_t before = PySet_GET_SIZE(w->shared);
    PyObject *address = PyLong_FromVoidPtr(x);
    bool is_new = address && PySet_Add(w->shared, address) == 0 && PySet_GET_SIZE(w->shared) > before;
    Py_XDECREF(address);
    return is_new;
}

static PyObject *map_tree(walk *w, PyObject *x, long depth);

/* Each container is copied first, so nothing can change under us. */
static PyObject *map_children(walk *w, PyObject *x, long depth) {
    bool is_dict = PyDict_CheckExact(x);
    PyObject *copy = is_dict ? PyDict_Copy(x) : PySequence_List(x), *key, *child;
    for (Py_ssize_t at = 0; copy && is_dict && PyDict_Next(copy, &at, &key, &child);) {
        PyObject *mapped = map_tree(w, child, depth + 1);
        if (!mapped || PyDict_SetItem(copy, key, mapped) < 0) Py_CLEAR(copy);
        Py_XDECREF(mapped);
    }
    for (Py_ssize_t i = 0; copy && !is_dict && i < PyList_GET_SIZE(copy); i++) {
        PyObject *mapped = map_tree(w, PyList_GET_ITEM(copy, i), depth + 1);
        if (!mapped || PyList_SetItem(copy, i, mapped) < 0) Py_CLEAR(copy);
    }
    return copy;
}

/* A copy of the containers with each leaf replaced. One that is not plain becomes slice(keys, children, rebuild). */
static PyObject *map_tree(walk *w, PyObject *x, long depth) {
    bool is_plain = PyDict_CheckExact(x) || PyTuple_CheckExact(x) || PyList_CheckExact(x);
    PyObject *opener = !is_plain && w->openers ? PyDict_GetItem(w->openers, (PyObject *)Py_TYPE(x)) : NULL;
    PySliceObject *opened = !w->openers && PySlice_Check(x) ? (PySliceObject *)x : NULL;
    if (!is_plain && !opener && !opened) return map_leaf(w, x);
    if (depth > w->limit || (w->shared && (opener || PyObject_Length(x)) && !is_first_sight(w, x))) return NULL;
    w->height = TB_MAX(w->height, depth);
    PyObject *node = opener ? PyObject_CallOneArg(opener, x) : NULL, *copy = NULL;
    if (!opener) copy = map_children(w, opened ? opened->stop : x, depth);
    else if (node && node != Py_None) copy = map_children(w, PyTuple_GET_ITEM(node, 1), depth);
    if (copy && opener) Py_SETREF(copy, PySlice_New(PyTuple_GET_ITEM(node, 0), copy, PyTuple_GET_ITEM(node, 2)));
    if (copy && opened) Py_SETREF(copy, PyObject_CallOneArg(opened->step, copy));
    if (copy && PyTuple_CheckExact(x)) Py_SETREF(copy, PyList_AsTuple(copy));
    Py_XDECREF(node);
    return copy;
}

/* Returns (leaves, skeleton, height); or None if a type is unknown, a container recurs, or it is too deep. */
PyObject *flatten_plain(PyObject *module, PyObject *args) {
    walk w = {0};
    PyObject *tree;
    if (!PyArg_ParseTuple(args, "OO!O!l", &tree, &PySet_Type, &w.leaf_types, &PyDict_Type, &w.openers, &w.limit)) return NULL;
    w.leaves = PyList_New(0), w.shared = PySet_New(NULL);
    PyObject *skeleton = w.leaves && w.shared ? map_tree(&w, tree, 1) : NULL;
    PyObject *result = skeleton ? Py_BuildValue("ONl", w.leaves, skeleton, w.height) : NULL;
    Py_XDECREF(w.leaves);
    Py_XDECREF(w.shared);
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

PyObject *fill_plain(PyObject *module, PyObject *args) {
    walk w = {.limit = LONG_MAX};
    PyObject *skeleton;
    return PyArg_ParseTuple(args, "OO!", &skeleton, &PyList_Type, &w.leaves) ? map_tree(&w, skeleton, 1) : NULL;
}
