/* The executor's quick half. It reads an array, looks up its recipe, and runs the steps that C has.
 * It decides nothing: a missing key goes to the planner, and any other step or surprise to _executor.py. */
#include "accelerator.h"

#define LAYOUT_BITS 10 /* a layout class, and whether the memory is writable */

engine python;

/* An ordinary error is Python's to find again and explain. False for an interrupt, which must get through. */
bool clear_error_for_fallback(void) {
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    return !PyErr_Occurred();
}

bool find_reader(job *j, PyObject *x, PyObject *request) {
    index_key key = {{request, (PyObject *)Py_TYPE(x)}, -1};
    PyObject *reader = recall(&key);
    if (!reader && (reader = PyObject_CallMethod(request, "native_reader", "(O)", x))) remember(&key, reader);
    j->x = x, j->reader = (NativeReader *)reader;
    j->fast_read = j->source.owner = NULL, j->recipe = NULL;
    j->exchange = reader && j->reader->exchange != Py_None ? (Exchange *)j->reader->exchange : NULL;
    return reader != NULL;
}

/* False, perhaps with an exception, if there is none that C can run. */
static bool find_recipe(job *j, PyObject *request, PyObject **context) {
    const view *v = &j->source;
    if (!read_view(j->exchange, j->memory, &j->source)) return false;
    if (j->reader->context != Py_None && !*context && !(*context = PyObject_CallNoArgs(j->reader->context))) return false;
    long layout = layout_class(v, NUMBER(j->reader->alignment));
    index_key key = {{(PyObject *)j->reader, *context, j->access, (PyObject *)v->descr},
                     (long)v->gpu << LAYOUT_BITS | layout << 1 | v->writable};
    PyObject *recipe = recall(&key);
    if (!recipe) {
        recipe = PyObject_CallMethod(request, "native_recipe", "OOOiiOl", j->x, j->reader->alignment, j->access,
                                     v->writable, v->gpu - 1, v->descr, layout);
        if (recipe) remember(&key, recipe);
    }
    if (recipe == Py_None) Py_CLEAR(recipe);
    return (j->recipe = (NativeRecipe *)recipe) != NULL;
}

static bool apply_policy(PyObject *rule, const job *j) {
    return j->recipe->loss == Py_None || ask(rule, j->recipe->loss) >= 0;
}

/* `*context` starts as NULL, serves all the arrays of one call, and is the caller's to release. */
outcome open_job(job *j, PyObject *request, PyObject **context) {
    PyObject *as_is = j->reader->as_is, *fast = j->reader->fast;
    int unread = PyBool_Check(as_is) ? as_is == Py_True : ask(as_is, j->x);
    if (unread) return unread < 0 ? FAILED : AS_IS;
    if (!(j->fast_read = fast == Py_None ? Py_NewRef(Py_None) : PyObject_CallOneArg(fast, j->x))) return FAILED;
    if (!PyTuple_Check(j->fast_read) || PyTuple_GET_SIZE(j->fast_read) != 2) return IN_PYTHON;
    j->access = PyTuple_GET_ITEM(j->fast_read, 0), j->memory = PyTuple_GET_ITEM(j->fast_read, 1);
    bool runs = find_recipe(j, request, context);
    bool is_watched = runs && j->recipe->copies == Py_True && PyList_GET_SIZE(python.observers);
    if (!runs || is_watched || !apply_policy(python.refuse_lossy, j)) return clear_error_for_fallback() ? IN_PYTHON : FAILED;
    return NUMBER(j->recipe->action) == ACTION_KEEP ? AS_IS : IN_C;
}

/* NULL, with or without an exception, if Python must take over: a value was out of range, say. */
PyObject *run_steps(job *j) {
    Action action = NUMBER(j->recipe->action);
    if (action == ACTION_VIEW)
        return lock_view(j->exchange, j->access, j->memory, &j->source) ? adopt_view(j->recipe, &j->source) : NULL;
    if (action == ACTION_TRANSFORM) return PyObject_CallOneArg(j->recipe->step, j->x);
    if (!memory_is_values(j->exchange, j->memory, &j->source)) return NULL;
    if (action != ACTION_COPY) return run_device_step(j, action);
    view copy;
    PyObject *result = copy_view((Output *)j->recipe->output, &j->source, &copy) ? adopt_view(j->recipe, &copy) : NULL;
    Py_XDECREF(copy.owner);
    if (result && !apply_policy(python.warn_lossy, j)) Py_CLEAR(result);
    return result;
}

/* A `step` is Python's own, so its error is final, and a second try would warn or copy twice. */
bool has_failed_for_good(const job *j) { return PyErr_Occurred() && j->recipe->step != Py_None; }

void close_job(job *j) {
    Py_XDECREF(j->source.owner);
    Py_XDECREF(j->recipe);
    Py_XDECREF(j->fast_read);
    Py_XDECREF(j->reader);
}

PyObject *run_request(PyObject *x, PyObject *request) {
    job j;
    PyObject *context = NULL, *result = NULL;
    outcome how = find_reader(&j, x, request) ? open_job(&j, request, &context) : FAILED;
    if (how == AS_IS) result = Py_NewRef(x);
    if (how == IN_C && !(result = run_steps(&j)) && has_failed_for_good(&j)) how = FAILED;
    if (!result && how != FAILED && clear_error_for_fallback())
        result = PyObject_CallFunctionObjArgs(python.run_one, x, request, j.fast_read, NULL);
    close_job(&j);
    Py_XDECREF(context);
    return result;
}

PyObject *convert(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return count == 2 ? run_request(args[0], args[1]) : PyErr_Format(PyExc_TypeError, "convert takes two arguments");
}

PyObject *connect_engine(PyObject *module, PyObject *args) {
    engine given;
    if (!PyArg_ParseTuple(args, "OOOOOOOOO!", &given.our_error, &given.request_at, &given.identify,
                          &given.run_one, &given.start_some, &given.finished, &given.refuse_lossy, &given.warn_lossy,
                          &PyList_Type, &given.observers))
        return NULL;
    Py_INCREF(args); /* it holds them all, for good */
    python = given;
    Py_RETURN_NONE;
}
