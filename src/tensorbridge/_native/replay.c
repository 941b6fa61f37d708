/* Replays routes that the planner chose. Whatever is not an exact match goes back to Python. */
#include "accelerator.h"

#include <structmember.h>
#include <time.h>

PyObject *copy_observer;

enum { COPY, WRITABLE, DONATE, ORDER, SYNC, DTYPE, DEVICE, OPTIONS };
static PyObject *option_names[OPTIONS];

typedef struct {
    int slot; /* as _route_tables.slot_of */
    PyObject *dtype, *device;
} options;

bool init_replay(void) {
    static const char *names[] = {"copy", "writable", "donate", "order", "sync", "dtype", "device"};
    for (int i = 0; i < OPTIONS; i++)
        if (!(option_names[i] = PyUnicode_InternFromString(names[i]))) return false;
    return PyType_Ready(&converter_type) == 0;
}

static bool is_text(PyObject *value, const char *text) {
    return PyUnicode_CheckExact(value) && PyUnicode_IS_COMPACT_ASCII(value) &&
           PyUnicode_GET_LENGTH(value) == (Py_ssize_t)strlen(text) && !memcmp(PyUnicode_DATA(value), text, strlen(text));
}

static bool read_option(options *o, PyObject *name, PyObject *value) {
    int which = 0, choice = value == Py_None ? 0 : value == Py_True ? 1 : value == Py_False ? 2 : -1;
    while (which < OPTIONS && option_names[which] != name) which++;
    switch (which) {
    case COPY: o->slot += choice; return choice >= 0;
    case WRITABLE: o->slot += 3 * choice; return choice >= 0;
    case DONATE: o->slot += 9 * (choice == 1); return choice > 0;
    case ORDER:
        choice = is_text(value, "C") ? 1 : is_text(value, "K") ? 0 : is_text(value, "F") ? 2 : -1;
        o->slot += 18 * choice;
        return choice >= 0;
    /* Only finished host arrays are replayed, so any valid mode gives the same result. */
    case SYNC: return choice == 0 || is_text(value, "allow") || is_text(value, "raise") || is_text(value, "warn");
    case DTYPE: o->dtype = value; return true;
    case DEVICE: o->device = value; return true;
    default: return false;
    }
}

/* An ordinary error is Python's to find again and explain. An interrupt must get through. */
static bool forgive(void) {
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    return !PyErr_Occurred();
}

static bool names_target(PyObject *to) { return PyUnicode_CheckExact(to) || PyModule_CheckExact(to); }

static PyObject *find_slots(PyObject *tables, PyObject *to) {
    return PyDict_GetItemWithError(tables, names_target(to) ? to : (PyObject *)Py_TYPE(to));
}

/* A new reference, because any call into Python may let another thread empty the cache. */
static PyObject *find_entry(PyObject *slots, const options *o, PyObject *x, PyObject *example) {
    PyObject *entries = FIELD(slots, o->slot), *key = (PyObject *)Py_TYPE(x), *entry;
    if (o->dtype == Py_None && o->device == Py_None) {
        entry = Py_XNewRef(PyDict_GetItemWithError(entries, key));
    } else {
        if (!(key = PyTuple_Pack(3, key, o->dtype, o->device))) return NULL;
        entry = Py_XNewRef(PyDict_GetItemWithError(entries, key));
        Py_DECREF(key);
    }
    if (entry && example && !guards_hold(FIELD(entry, ENTRY_EXAMPLE_GUARDS), example)) Py_CLEAR(entry);
    return entry;
}

/* Reads `x` with the first reader that can. Returns the key of its route, or -1. */
static long read_source(PyObject *readers, PyObject *x, view *v, PyObject **reader) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(readers); i++) {
        if (read_view(*reader = FIELD(readers, i), x, v)) {
            long facts = facts_of(v);
            return facts < 0 ? -1 : facts * 8 + i;
        }
        if (!forgive()) break;
    }
    return -1;
}

typedef struct {
    PyObject *entry, *route; /* owned; no route means that the array is returned unread */
    PyObject *reader;
    view source;
} match;

static void drop_match(match *m) {
    Py_CLEAR(m->source.owner);
    Py_CLEAR(m->route);
    Py_CLEAR(m->entry);
}

/* Steals `entry`. Call drop_match afterwards, whatever the result. */
static bool find_route(match *m, PyObject *entry, PyObject *x) {
    m->entry = entry, m->route = NULL, m->source.owner = NULL;
    if (FIELD(entry, ENTRY_IDENTITY_GUARDS) != Py_None) return guards_hold(FIELD(entry, ENTRY_IDENTITY_GUARDS), x);
    long key = read_source(FIELD(entry, ENTRY_READERS), x, &m->source, &m->reader);
    PyObject *routes = FIELD(entry, ENTRY_ROUTES); /* few, so a search beats hashing */
    for (Py_ssize_t i = 0; !m->route && i < PyList_GET_SIZE(routes); i++)
        if (NUMBER(PyList_GET_ITEM(routes, i), ROUTE_KEY) == key) m->route = Py_NewRef(PyList_GET_ITEM(routes, i));
    return m->route && guards_hold(FIELD(m->route, ROUTE_GUARDS), x) &&
           guards_hold(FIELD(FIELD(m->route, ROUTE_ADOPTER), ADOPTER_GUARDS), NULL);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static bool report_copy(PyObject *route, const view *v, double seconds) {
    Py_ssize_t bytes = v->itemsize;
    for (int d = 0; d < v->ndim; d++) bytes *= v->shape[d];
    PyObject *observer = Py_NewRef(copy_observer);
    PyObject *result = PyObject_CallFunction(observer, "Odn", FIELD(route, ROUTE_LABEL), seconds, bytes);
    Py_DECREF(observer);
    Py_XDECREF(result);
    return result != NULL;
}

static PyObject *follow_route(match *m, PyObject *x) {
    PyObject *route = m->route;
    long action = route ? NUMBER(route, ROUTE_ACTION) : ACTION_RETURN;
    if (action == ACTION_RETURN) return Py_NewRef(x);
    PyObject *adopter = FIELD(route, ROUTE_ADOPTER), *result = NULL;
    int type_code = (int)NUMBER(route, ROUTE_TYPE_CODE);
    bool read_only = FIELD(route, ROUTE_READ_ONLY) == Py_True;
    if (action == ACTION_SHARE)
        return hold_view(m->reader, x, &m->source) ? adopt_view(adopter, &m->source, type_code, read_only) : NULL;

    if (!memory_is_values(m->reader, x, &m->source)) return NULL;
    double started = copy_observer ? now() : 0;
    view copy;
    if (copy_view(route, &m->source, &copy)) result = adopt_view(adopter, &copy, type_code, read_only);
    if (result && started && copy_observer && !report_copy(route, &copy, now() - started)) Py_CLEAR(result);
    Py_XDECREF(copy.owner);
    return result;
}

PyObject *route_key(PyObject *module, PyObject *args) {
    PyObject *readers, *x, *reader;
    view v = {.owner = NULL};
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &readers, &x)) return NULL;
    long key = read_source(readers, x, &v, &reader);
    Py_XDECREF(v.owner);
    return PyErr_Occurred() ? NULL : key < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(key);
}

/* ---- One array: the object behind to_numpy, convert and the rest. ---- */

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *function;
    PyObject *routes; /* one target's slots; for `convert`, the dict of all targets' */
    PyObject *dict, *weak_references;
} converter;

static PyObject *replay(converter *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    options o = {0, Py_None, Py_None};
    bool takes_target = PyDict_CheckExact(self->routes);
    if (count != 1 + takes_target) return NULL;
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); i++)
        if (!read_option(&o, FIELD(names, i), args[count + i])) return NULL;
    PyObject *slots = Py_XNewRef(takes_target ? find_slots(self->routes, args[1]) : self->routes);
    if (!slots) return NULL;
    PyObject *entry = find_entry(slots, &o, args[0], takes_target ? args[1] : NULL);
    Py_DECREF(slots);
    if (!entry) return NULL;
    match m;
    PyObject *result = find_route(&m, entry, args[0]) ? follow_route(&m, args[0]) : NULL;
    drop_match(&m);
    return result;
}

static PyObject *call_converter(PyObject *self, PyObject *const *args, size_t count, PyObject *names) {
    PyObject *result = replay((converter *)self, args, PyVectorcall_NARGS(count), names);
    return result || !forgive() ? result : PyObject_Vectorcall(((converter *)self)->function, args, count, names);
}

static PyObject *new_converter(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *function, *routes;
    if (!PyArg_ParseTuple(args, "OO", &function, &routes)) return NULL;
    converter *self = (converter *)type->tp_alloc(type, 0);
    if (self) self->call = call_converter, self->function = Py_NewRef(function), self->routes = Py_NewRef(routes);
    return (PyObject *)self;
}

static int visit_converter(converter *self, visitproc visit, void *arg) {
    Py_VISIT(self->function);
    Py_VISIT(self->routes);
    Py_VISIT(self->dict);
    return 0;
}

static void free_converter(converter *self) {
    PyObject_GC_UnTrack(self);
    if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
    Py_XDECREF(self->function);
    Py_XDECREF(self->routes);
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

/* ---- Many arrays: the leaves of a tree. ---- */

typedef struct {
    match found;
    PyObject *x;
    Py_ssize_t twin; /* the first leaf that is this same array, which may be this one */
} leaf;

static bool is_tied(const leaf *l) { return l->found.route && FIELD(l->found.route, ROUTE_TIES) == Py_True; }

static bool same_array(const leaf *a, const leaf *b) {
    const view *v = &a->found.source, *w = &b->found.source;
    return a->x == b->x ||
           (is_tied(a) && a->found.route == b->found.route && v->data == w->data && v->ndim == w->ndim &&
            !memcmp(v->shape, w->shape, v->ndim * sizeof *v->shape) &&
            !memcmp(v->strides, w->strides, v->ndim * sizeof *v->strides) &&
            memory_is_values(a->found.reader, a->x, v) && memory_is_values(b->found.reader, b->x, w));
}

/* `seen` is an open hash table of leaf numbers plus one. */
static Py_ssize_t find_twin(const leaf *leaves, Py_ssize_t i, Py_ssize_t *seen, size_t mask) {
    const view *v = &leaves[i].found.source;
    const uint64_t spread = 0x9e3779b97f4a7c15u;
    uint64_t hash = (uintptr_t)(is_tied(&leaves[i]) ? (void *)v->data : (void *)leaves[i].x) * spread;
    for (int d = 0; is_tied(&leaves[i]) && d < v->ndim; d++)
        hash = ((hash ^ (uint64_t)v->shape[d]) * spread ^ (uint64_t)v->strides[d]) * spread;
    size_t at = hash >> 32 & mask;
    while (seen[at] && !same_array(&leaves[seen[at] - 1], &leaves[i])) at = (at + 1) & mask;
    if (!seen[at]) seen[at] = i + 1;
    return seen[at] - 1;
}

static bool append_index(PyObject *list, Py_ssize_t index) {
    PyObject *number = PyLong_FromSsize_t(index);
    bool done = number && PyList_Append(list, number) == 0;
    Py_XDECREF(number);
    return done;
}

/* Returns (results, numbers of the leaves whose type is new to the cache), or None if Python must do all.
 * Every route is found before any is followed, so that tied arrays are never split between the two. */
PyObject *replay_many(PyObject *module, PyObject *args) {
    PyObject *tables, *items, *to, *given, *kept, *name, *value;
    if (!PyArg_ParseTuple(args, "O!O!OO!O!", &PyDict_Type, &tables, &PyList_Type, &items, &to, &PyDict_Type, &given,
                          &PyFrozenSet_Type, &kept))
        return NULL;
    options o = {0, Py_None, Py_None};
    for (Py_ssize_t at = 0; PyDict_Next(given, &at, &name, &value);)
        if (!read_option(&o, name, value)) Py_RETURN_NONE;

    Py_ssize_t count = PyList_GET_SIZE(items), capacity = 16, reached = 0;
    while (capacity < 2 * count) capacity *= 2;
    PyObject *slots = Py_XNewRef(find_slots(tables, to)), *results = PyList_GetSlice(items, 0, count);
    PyObject *unknown = PyList_New(0), *entry = NULL, *answer = NULL;
    leaf *leaves = PyMem_New(leaf, count + 1);
    Py_ssize_t *seen = PyMem_Calloc(capacity, sizeof *seen);
    bool good = slots && results && unknown && leaves && seen;
    for (; good && reached < count; reached++) {
        leaf *l = &leaves[reached];
        l->x = PyList_GET_ITEM(items, reached), l->twin = -1;
        l->found.entry = l->found.route = l->found.source.owner = NULL;
        if (!reached || Py_TYPE(l->x) != Py_TYPE(l[-1].x)) Py_XSETREF(entry, find_entry(slots, &o, l->x, to));
        if (entry) {
            good = find_route(&l->found, Py_NewRef(entry), l->x);
            if (good) l->twin = find_twin(leaves, reached, seen, capacity - 1);
        } else {
            good = !PyErr_Occurred() && (PySet_Contains(kept, (PyObject *)Py_TYPE(l->x)) == 1 || append_index(unknown, reached));
        }
        good = good && !PyErr_Occurred();
    }
    for (Py_ssize_t i = 0; good && i < count; i++) {
        leaf *l = &leaves[i];
        if (l->twin < 0) continue;
        PyObject *result = l->twin == i ? follow_route(&l->found, l->x) : Py_NewRef(PyList_GET_ITEM(results, l->twin));
        good = result && PyList_SetItem(results, i, result) == 0;
    }
    while (reached) drop_match(&leaves[--reached].found);
    if (good) answer = PyTuple_Pack(2, results, unknown);
    else if (forgive()) answer = Py_NewRef(Py_None);
    PyMem_Free(leaves);
    PyMem_Free(seen);
    Py_XDECREF(entry);
    Py_XDECREF(slots);
    Py_XDECREF(results);
    Py_XDECREF(unknown);
    return answer;
}
