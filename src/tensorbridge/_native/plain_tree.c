/* Flattens trees of plain dicts, lists, tuples and known leaves. Anything else is left to optree. */
#include "accelerator.h"

typedef struct {
    PyObject *leaves;
    PyObject *leaf_types, *shared; /* NULL when filling */
    PyTypeObject *last_leaf_type;
    Py_ssize_t next;
    long limit, height;
} walk;

/* NULL without an exception: the tree is not plain. */
static PyObject *map_leaf(walk *w, PyObject *x) {
    if (!w->leaf_types) return Py_XNewRef(PyList_GetItem(w->leaves, w->next++));
    if (Py_TYPE(x) != w->last_leaf_type && PySet_Contains(w->leaf_types, (PyObject *)Py_TYPE(x)) != 1) return NULL;
    w->last_leaf_type = Py_TYPE(x);
    return PyList_Append(w->leaves, x) == 0 ? Py_NewRef(Py_None) : NULL;
}

static bool is_first_sight(walk *w, PyObject *x) {
    Py_ssize_t before = PySet_GET_SIZE(w->shared);
    PyObject *address = PyLong_FromVoidPtr(x);
    bool is_new = address && PySet_Add(w->shared, address) == 0 && PySet_GET_SIZE(w->shared) > before;
    Py_XDECREF(address);
    return is_new;
}

/* A copy of the containers with each leaf replaced. Each is copied first, so nothing can change under us. */
static PyObject *map_tree(walk *w, PyObject *x, long depth) {
    bool is_dict = PyDict_CheckExact(x), is_tuple = PyTuple_CheckExact(x);
    if (!is_dict && !is_tuple && !PyList_CheckExact(x)) return map_leaf(w, x);
    if (depth > w->limit || (w->shared && PyObject_Length(x) && !is_first_sight(w, x))) return NULL;
    w->height = TB_MAX(w->height, depth);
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
    if (copy && is_tuple) Py_SETREF(copy, PyList_AsTuple(copy));
    return copy;
}

/* Returns (leaves, skeleton, height); or None if a type is unknown, a container recurs, or it is too deep. */
PyObject *flatten_plain(PyObject *module, PyObject *args) {
    walk w = {0};
    PyObject *tree;
    if (!PyArg_ParseTuple(args, "OO!l", &tree, &PySet_Type, &w.leaf_types, &w.limit)) return NULL;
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
