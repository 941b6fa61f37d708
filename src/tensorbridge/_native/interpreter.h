/* What differs between versions of CPython, and between builds with the GIL and without. */
#ifndef TB_INTERPRETER_H
#define TB_INTERPRETER_H

#include <Python.h>

#include "kernel/system.h"

#if PY_VERSION_HEX < 0x030d0000
#define Py_IsFinalizing _Py_IsFinalizing
#endif

#ifdef Py_GIL_DISABLED
/* Protects our own statics. No Python code may run while one is taken. */
typedef PyMutex guard;
TB_INLINE void take_guard(guard *g) { PyMutex_Lock(g); }
TB_INLINE void drop_guard(guard *g) { PyMutex_Unlock(g); }

/* An item of a list or a tuple, valid until `drop_item`. NULL if another thread has just shortened the list. */
TB_INLINE PyObject *hold_item(PyObject *row, Py_ssize_t i) {
    PyObject *item = PyList_CheckExact(row) ? PyList_GetItemRef(row, i) : Py_NewRef(PyTuple_GET_ITEM(row, i));
    if (!item) PyErr_Clear();
    return item;
}
TB_INLINE void drop_item(PyObject *item) { Py_XDECREF(item); }

#if PY_VERSION_HEX >= 0x030e0000
TB_INLINE bool has_one_holder(PyObject *x) { return PyUnstable_Object_IsUniquelyReferenced(x); }
#else
TB_INLINE bool has_one_holder(PyObject *x) { return false; }
#endif

#else /* The GIL is the guard, and keeps an item alive so long as no Python code runs. */
typedef char guard;
TB_INLINE void take_guard(guard *g) {}
TB_INLINE void drop_guard(guard *g) {}
TB_INLINE PyObject *hold_item(PyObject *row, Py_ssize_t i) { return PySequence_Fast_GET_ITEM(row, i); }
TB_INLINE void drop_item(PyObject *item) {}
TB_INLINE bool has_one_holder(PyObject *x) { return Py_REFCNT(x) == 1; }
#endif

#endif
