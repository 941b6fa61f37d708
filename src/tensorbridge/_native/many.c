/* The executor's `start`. All leaves are read before any is converted, so that ties are found and a refusal comes first. */
#include "accelerator.h"

typedef struct {
    job job;
    outcome how;
    Py_ssize_t twin; /* the first leaf that is this same array, which may be this one */
} leaf;

typedef struct {
    leaf *leaves;
    Py_ssize_t *seen; /* an open hash table of leaf numbers plus one */
    size_t mask;
} table;

static bool same_object(const job *a, const job *b) { return a->x == b->x; }

static bool same_elements(const job *a, const job *b) {
    const view *v = &a->source, *w = &b->source;
    bool same = a->recipe == b->recipe && a->reader == b->reader && v->data == w->data && v->ndim == w->ndim;
    for (int d = 0; same && d < v->ndim; d++)
        same = v->shape[d] == w->shape[d] && (v->shape[d] == 1 || v->strides[d] == w->strides[d]);
    return same;
}

static uint64_t mix(uint64_t hash, uint64_t value) { return (hash ^ value) * 0x9e3779b97f4a7c15u; }

static Py_ssize_t find_twin(table *t, Py_ssize_t i, uint64_t hash, bool (*same)(const job *, const job *)) {
    size_t at = hash >> 32 & t->mask;
    while (t->seen[at] && (t->seen[at] - 1 == i || !same(&t->leaves[t->seen[at] - 1].job, &t->leaves[i].job)))
        at = (at + 1) & t->mask;
    if (!t->seen[at]) t->seen[at] = i + 1;
    return t->seen[at] - 1;
}

static uint64_t hash_elements(const view *v) {
    uint64_t hash = mix(0, (uintptr_t)v->data);
    for (int d = 0; d < v->ndim; d++)
        if (v->shape[d] > 1) hash = mix(mix(hash, v->shape[d]), v->strides[d]);
    return hash;
}

/* A leaf that Python has to finish takes its twins along, because its result is not there yet. */
static outcome open_leaf(table *t, Py_ssize_t i, PyObject *x, PyObject *request, PyObject **context) {
    leaf *l = &t->leaves[i];
    job *j = &l->job;
    l->twin = i;
    Leaf kind = find_reader(j, x, request) ? NUMBER(j->reader->leaf) : LEAF_UNKNOWN;
    if (kind == LEAF_KEPT) return AS_IS;
    if (kind == LEAF_ARRAY && (l->twin = find_twin(t, i, mix(0, (uintptr_t)x), same_object)) != i)
        return t->leaves[l->twin].how == IN_PYTHON ? IN_PYTHON : AS_IS;
    outcome how = kind == LEAF_UNKNOWN ? FAILED : open_job(j, request, context);
    /* A framework's error is final: MXNet raises a failed computation's only once, and then gives what is in memory. */
    if (how == FAILED && kind != LEAF_UNKNOWN && !PyErr_ExceptionMatches(python.our_error)) return FAILED;
    if (how == IN_C && !memory_is_values(j->exchange, j->memory, &j->source)) how = FAILED;
    if (how != IN_C) Py_CLEAR(j->recipe);
    if (how == FAILED) return clear_error_for_fallback() ? IN_PYTHON : FAILED; /* which adds the path to the error */
    if (how != IN_C) return how;
    if (NUMBER(j->recipe->action) == ACTION_RECEIVE) return IN_PYTHON; /* all downloads share one wait */
    if (j->recipe->ties == Py_True) l->twin = find_twin(t, i, hash_elements(&j->source), same_elements);
    return l->twin == i ? IN_C : AS_IS;
}

/* Has Python start those leaves from `first` to `end` that are its own, and tells it what was read of each. */
static PyObject *start_in_python(const leaf *leaves, Py_ssize_t first, Py_ssize_t end, PyObject *results,
                                 PyObject *const *args) {
    PyObject *reads = PyDict_New();
    for (Py_ssize_t i = first; reads && i < end; i++) {
        const job *j = &leaves[i].job;
        if (leaves[i].how != IN_PYTHON) continue;
        PyObject *position = PyLong_FromSsize_t(i);
        PyObject *read = j->recipe && j->recipe->open_view != Py_None ? open_download(j)
                         : Py_NewRef(j->fast_read ? j->fast_read : Py_Ellipsis);
        if (!position || !read || PyDict_SetItem(reads, position, read) < 0) Py_CLEAR(reads);
        Py_XDECREF(position);
        Py_XDECREF(read);
    }
    PyObject *pending = reads ? PyObject_CallFunctionObjArgs(python.start_some, results, args[1], args[2], args[3], reads, NULL) : NULL;
    Py_XDECREF(reads);
    return pending;
}

static bool run_leaf(leaf *leaves, Py_ssize_t i, PyObject *results, PyObject *const *args) {
    leaf *l = &leaves[i];
    PyObject *result = l->twin == i ? run_steps(&l->job) : Py_NewRef(PyList_GET_ITEM(results, l->twin));
    if (result) return PyList_SetItem(results, i, result) == 0;
    if (has_failed_for_good(&l->job) || !clear_error_for_fallback()) return false;
    l->how = IN_PYTHON;
    PyObject *pending = start_in_python(leaves, i, i + 1, results, args);
    PyObject *done = pending ? PyObject_CallMethod(pending, "finish", NULL) : NULL;
    Py_XDECREF(pending);
    Py_XDECREF(done);
    return done != NULL;
}

/* start(items, request, locate, op). Our own leaves are finished at once, in the list that Python's will join. */
PyObject *start(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (given != 4) return PyErr_Format(PyExc_TypeError, "start takes four arguments");
    PyObject *items = PySequence_Tuple(args[0]), *context = NULL, *pending = NULL;
    if (!items) return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(items), capacity = 16, reached = 0;
    while (capacity < 4 * count) capacity *= 2;
    table t = {PyMem_New(leaf, TB_MAX(count, 1)), PyMem_Calloc(capacity, sizeof *t.seen), capacity - 1};
    PyObject *results = t.leaves && t.seen ? PySequence_List(items) : PyErr_NoMemory();
    bool good = results != NULL, needs_python = false;
    for (; good && reached < count; reached++) {
        outcome how = t.leaves[reached].how = open_leaf(&t, reached, PyTuple_GET_ITEM(items, reached), args[1], &context);
        good = how != FAILED, needs_python |= how == IN_PYTHON;
    }
    if (good && needs_python) good = (pending = start_in_python(t.leaves, 0, count, results, args)) != NULL;
    for (Py_ssize_t i = 0; good && i < count; i++) {
        const leaf *l = &t.leaves[i];
        if (l->how == IN_C || (l->how == AS_IS && l->twin != i)) good = run_leaf(t.leaves, i, results, args);
    }
    if (good && !pending) pending = PyObject_CallOneArg(python.finished, results);
    while (reached) close_job(&t.leaves[--reached].job);
    PyMem_Free(t.leaves);
    PyMem_Free(t.seen);
    Py_XDECREF(context);
    Py_XDECREF(results);
    Py_DECREF(items);
    if (!good) Py_CLEAR(pending);
    return pending;
}
