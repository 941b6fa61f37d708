/* Shared by the files that touch Python. */
#ifndef TB_ACCELERATOR_H
#define TB_ACCELERATOR_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>
#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tb_numpy_api
#ifndef TB_MODULE
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "dlpack.h"
#include "interpreter.h"
#include "kernel/copy.h"

#define NUMBER PyLong_AsLong
#define VIEW_AXES 8 /* arrays with more are run by Python */

/* The named tuples and enums of _records.py, which explains them. Their spelling is compared with that at import. */
#define RECORD(name, ...) \
    typedef struct { char header[offsetof(PyTupleObject, ob_item)]; PyObject __VA_ARGS__; } name; \
    __attribute__((unused)) static const char name##_spelling[] = #__VA_ARGS__
#define CHOICE(name, ...) \
    typedef enum { __VA_ARGS__ } name; \
    __attribute__((unused)) static const char name##_spelling[] = #__VA_ARGS__

CHOICE(Leaf, LEAF_KEPT, LEAF_ARRAY, LEAF_NUMBER, LEAF_UNKNOWN);
CHOICE(Action, ACTION_KEEP, ACTION_VIEW, ACTION_COPY, ACTION_TRANSFORM, ACTION_HAND_OVER, ACTION_SEND, ACTION_RECEIVE);
RECORD(Exchange, *api, *storage, *start, *nbytes, *resizable, *is_negated, *is_conjugated, *lock, *lock_detached,
       *lock_extended);
RECORD(NativeReader, *as_is, *fast, *exchange, *leaf, *alignment, *context);
RECORD(Kernel, *swap, *cast, *lanes);
RECORD(Output, *dtype, *type_code, *order, *alignment, *kernel, *read_only);
RECORD(Adopter, *from_view, *from_capsule, *exchange_api, *is_tracing);
RECORD(NativeRecipe, *action, *copies, *ties, *loss, *output, *adopter, *step, *send_bytes, *open_view);

typedef struct {
    char *data;
    int ndim;
    int gpu; /* counted from 1, and 0 for the host. The host cannot read a GPU's `data` */
    bool writable;
    bool owner_matches; /* `owner` is an ndarray of exactly this view */
    bool owner_is_ours; /* and nobody else holds it */
    npy_intp itemsize, shape[VIEW_AXES], strides[VIEW_AXES];
    PyArray_Descr *descr; /* borrowed, from `owner` or from a table */
    PyObject *owner;      /* keeps the memory alive */
} view;

/* view.c. A false or NULL result may leave an exception set. `exchange` is NULL for NumPy's memory and buffers. */
extern PyObject *writable_access, *built_access;
bool init_views(void);
bool learn_dtype(int code, int bits, PyArray_Descr *descr);
PyObject *call_on(PyObject *function, PyObject *x);
int ask(PyObject *question, PyObject *x); /* 1, 0, or -1 for an exception */
bool may_write(PyArrayObject *array);
void view_of_array(PyArrayObject *array, view *v);
bool read_view(const Exchange *exchange, PyObject *memory, view *v);
bool memory_is_values(const Exchange *exchange, PyObject *memory, const view *v);
bool lock_view(const Exchange *exchange, PyObject *access, PyObject *memory, view *v);
bool is_contiguous(const view *v, bool fortran);
void memory_order(const view *v, int *axes);
long layout_class(const view *v, long alignment);

/* adopt.c */
PyObject *adopt_view(const NativeRecipe *recipe, view *v);
PyObject *wrap_view(const view *v);
PyObject *import_by_exchange(const dl_exchange *table, const view *v, int type_code);
PyObject *make_capsule(const view *v, int type_code);
bool copy_view(const Output *output, const view *from, view *to);
bool run_kernel(tb_job *job, const Kernel *kernel);

/* runner.c */
typedef struct {
    PyObject *our_error, *request_at, *identify, *run_one, *start_some, *finished, *refuse_lossy, *warn_lossy, *observers;
} engine;
typedef enum { FAILED, AS_IS, IN_C, IN_PYTHON } outcome;
typedef struct {
    PyObject *x; /* borrowed */
    NativeReader *reader;
    const Exchange *exchange; /* the reader's, or NULL */
    PyObject *fast_read;      /* NULL until reached, as is the recipe */
    PyObject *access, *memory; /* the items of `fast_read` */
    NativeRecipe *recipe;
    view source;
} job;

extern engine python;
bool clear_error_for_fallback(void);
bool find_reader(job *j, PyObject *x, PyObject *request);
outcome open_job(job *j, PyObject *request, PyObject **context);
PyObject *run_steps(job *j);
bool has_failed_for_good(const job *j);
void close_job(job *j);
PyObject *run_request(PyObject *x, PyObject *request);
PyObject *convert(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *connect_engine(PyObject *module, PyObject *args);

/* devices.c */
PyObject *run_device_step(const job *j, Action action);
PyObject *open_download(const job *j);
PyObject *with_owner(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* driver.c */
PyObject *connect_driver(PyObject *module, PyObject *args);
PyObject *copy_up(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *copy_down(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* index.c */
#define INDEX_PARTS 6
typedef struct {
    PyObject *parts[INDEX_PARTS]; /* NULL where unused */
    long number;
} index_key;

PyObject *recall(const index_key *key); /* a new reference, or NULL */
void remember(const index_key *key, PyObject *value);
PyObject *forget(PyObject *module, PyObject *unused);

/* readers.c */
PyObject *read_checked(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *read_numbers(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* many.c */
PyObject *start(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* converter.c */
extern PyTypeObject converter_type;
bool frames_are_watched(void);

/* plain_tree.c */
PyObject *flatten_plain(PyObject *module, PyObject *args);
PyObject *fill_plain(PyObject *module, PyObject *args);

/* buffer_hook.c */
PyObject *hook_buffer(PyObject *module, PyObject *args);

#endif
