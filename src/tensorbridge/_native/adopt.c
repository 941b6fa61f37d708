/* Turning a view into the target's array, by sharing it or by copying it first. */
#include "accelerator.h"

#define RELEASE_GIL_FROM (1 << 16)
#define BYTES_PER_THREAD (3 << 18) /* read plus written */

typedef struct export {
    union { dl_legacy legacy; dl_versioned versioned; };
    PyObject *owner;
    struct export *next; /* in the list of those that wait for the GIL */
    int64_t shape[VIEW_AXES], strides[VIEW_AXES];
} export;

static export *deferred;

static int release_deferred(void *unused) {
    for (export *exported = ATOMIC_SWAP(deferred, NULL, ACQUIRE), *next; exported; exported = next) {
        next = exported->next;
        Py_DECREF(exported->owner);
        free(exported);
    }
    return 0;
}

/* Called from any thread. A framework's own threads must not wait for the GIL: its holder may be waiting
 * for them, at a fork or at exit. They leave the work to the interpreter. At shutdown the owner is leaked. */
static void release(export *exported) {
    if (!Py_IsInitialized() || Py_IsFinalizing()) {
        free(exported);
    } else if (PyGILState_GetThisThreadState()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(exported->owner);
        PyGILState_Release(state);
        free(exported);
    } else {
        export *head = ATOMIC_LOAD(deferred, RELAXED);
        do exported->next = head;
        while (!ATOMIC_REPLACE(deferred, head, exported, RELEASE));
        if (!head) Py_AddPendingCall(release_deferred, NULL); /* if this fails, the next export does it */
    }
}

static void release_legacy(dl_legacy *managed) { release((export *)managed); }
static void release_versioned(dl_versioned *managed) { release((export *)managed); }

static void drop_capsule(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor")) release(PyCapsule_GetPointer(capsule, "dltensor"));
}

static export *export_view(const view *v, int type_code, bool versioned) {
    if (ATOMIC_LOAD(deferred, RELAXED)) release_deferred(NULL);
    export *exported = malloc(sizeof *exported);
    if (!exported) return (export *)PyErr_NoMemory();
    int shift = __builtin_ctz((unsigned)v->itemsize);
    for (int64_t d = v->ndim - 1, dense = 1; d >= 0; dense *= TB_MAX(v->shape[d], 1), d--) {
        exported->shape[d] = v->shape[d];
        exported->strides[d] = v->shape[d] == 1 ? dense : v->strides[d] >> shift;
    }
    dl_tensor tensor = {v->data, v->gpu ? DL_CUDA : DL_CPU, TB_MAX(v->gpu - 1, 0), v->ndim, (uint8_t)type_code,
                        (uint8_t)(v->itemsize * 8), 1, exported->shape, exported->strides, 0};
    if (versioned) exported->versioned = (dl_versioned){1, 1, NULL, release_versioned, 0, tensor};
    else exported->legacy = (dl_legacy){tensor, NULL, release_legacy};
    exported->owner = Py_NewRef(v->owner);
    return exported;
}

PyObject *import_by_exchange(const dl_exchange *table, const view *v, int type_code) {
    export *exported = export_view(v, type_code, true);
    void *result = NULL;
    /* The importer owns the tensor from here, whether or not it succeeds. */
    return exported && table->import_managed(&exported->versioned, &result) == 0 ? result : NULL;
}

PyObject *make_capsule(const view *v, int type_code) {
    export *exported = export_view(v, type_code, false);
    PyObject *capsule = exported ? PyCapsule_New(exported, "dltensor", drop_capsule) : NULL;
    if (exported && !capsule) release(exported);
    return capsule;
}

PyObject *wrap_view(const view *v) {
    Py_INCREF(v->descr);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, v->descr, v->ndim, v->shape, v->strides, v->data,
                                           v->writable ? NPY_ARRAY_WRITEABLE : 0, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(v->owner)) < 0) Py_CLEAR(array);
    return array;
}

/* The "protect" step, and _steps._tidied. */
static PyObject *as_array(const Output *output, view *v) {
    PyObject *dtype = output->dtype;
    if (dtype != Py_None && dtype != (PyObject *)v->descr) v->descr = (PyArray_Descr *)dtype, v->owner_matches = false;
    if (output->read_only == Py_True) {
        v->writable = false;
        if (v->owner_matches && v->owner_is_ours) PyArray_CLEARFLAGS((PyArrayObject *)v->owner, NPY_ARRAY_WRITEABLE);
        v->owner_matches = v->owner_matches && !PyArray_ISWRITEABLE((PyArrayObject *)v->owner);
    }
    if (NUMBER(output->alignment) > 1)
        for (npy_intp d = v->ndim - 1, dense = v->itemsize; d >= 0; dense *= TB_MAX(v->shape[d], 1), d--)
            if (v->shape[d] == 1 && v->strides[d] != dense) v->strides[d] = dense, v->owner_matches = false;
    return v->owner_matches ? Py_NewRef(v->owner) : wrap_view(v);
}

PyObject *adopt_view(const NativeRecipe *recipe, view *v) {
    const Adopter *adopter = (Adopter *)recipe->adopter;
    const Output *output = (Output *)recipe->output;
    PyObject *answer = adopter->is_tracing == Py_None ? Py_NewRef(Py_False) : PyObject_CallNoArgs(adopter->is_tracing);
    int is_tracing = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    if (is_tracing < 0) return NULL;
    if (adopter->exchange_api != Py_None && !is_tracing)
        return import_by_exchange(PyLong_AsVoidPtr(adopter->exchange_api), v, NUMBER(output->type_code));
    bool by_capsule = adopter->from_capsule != Py_None && !is_tracing;
    PyObject *adopt = by_capsule ? adopter->from_capsule : adopter->from_view;
    PyObject *value = by_capsule ? make_capsule(v, NUMBER(output->type_code)) : as_array(output, v);
    if (value && adopt != Py_None) Py_SETREF(value, PyObject_CallOneArg(adopt, value));
    return value;
}

/* Completes `job` from `kernel`, and runs it. job->threads is a request, or 0 to choose by size. */
bool run_kernel(tb_job *job, const Kernel *kernel) {
    intptr_t work = job->src_size + job->dst_size;
    for (int d = 0; d < job->ndim; d++) work *= job->shape[d];
    job->swap = NUMBER(kernel->swap), job->cast = NUMBER(kernel->cast), job->lanes = NUMBER(kernel->lanes);
    if (!job->threads) {
        int limit = work < 2 * BYTES_PER_THREAD ? 1 : tb_thread_limit();
        job->threads = (int)TB_MAX(1, TB_MIN(limit, work / BYTES_PER_THREAD));
    }
    if (work < RELEASE_GIL_FROM) return tb_copy(job);
    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = tb_copy(job);
    Py_END_ALLOW_THREADS
    return done;
}

/* Whatever the result, `to->owner` is the caller's to release. */
bool copy_view(const Output *output, const view *from, view *to) {
    long order = PyUnicode_READ_CHAR(output->order, 0), alignment = NUMBER(output->alignment);
    const Kernel *kernel = (Kernel *)output->kernel;
    bool unchanged = NUMBER(kernel->swap) == 0 && NUMBER(kernel->cast) < 0, empty = false;
    int axes[VIEW_AXES];
    if (order == 'K') memory_order(from, axes);
    else for (int d = 0; d < from->ndim; d++) axes[d] = order == 'F' ? d : from->ndim - 1 - d;

    to->descr = output->dtype == Py_None ? from->descr : (PyArray_Descr *)output->dtype;
    to->ndim = from->ndim, to->itemsize = PyDataType_ELSIZE(to->descr), to->writable = true;
    to->gpu = 0, to->owner = NULL;
    npy_intp bytes = to->itemsize, padded;
    for (int i = 0; i < from->ndim; i++) {
        int d = axes[i];
        to->shape[d] = from->shape[d], to->strides[d] = bytes;
        unchanged &= from->shape[d] == 1 || from->strides[d] == bytes;
        empty |= !from->shape[d];
        if (__builtin_mul_overflow(bytes, TB_MAX(from->shape[d], 1), &bytes)) return false;
    }
    if (empty) bytes = 0, unchanged = false;
    if (__builtin_add_overflow(bytes, alignment, &padded)) return false;
    to->owner_matches = to->owner_is_ours = alignment == 1;
    if (to->owner_matches) {
        Py_INCREF(to->descr);
        to->owner = PyArray_NewFromDescr(&PyArray_Type, to->descr, to->ndim, to->shape,
                                         order == 'C' || to->ndim < 2 ? NULL : to->strides, NULL, 0, NULL);
    } else {
        to->owner = PyArray_SimpleNew(1, &padded, NPY_UINT8);
    }
    if (!to->owner) return false;
    to->data = PyArray_BYTES((PyArrayObject *)to->owner);
    to->data += -(uintptr_t)to->data & (alignment - 1);
    if (unchanged && 2 * bytes < RELEASE_GIL_FROM) {
        tb_move(to->data, from->data, bytes);
        return true;
    }
    tb_job job = {.dst = to->data, .src = from->data, .ndim = from->ndim, .shape = from->shape,
                  .dst_strides = to->strides, .src_strides = from->strides, .dst_size = (int)to->itemsize,
                  .src_size = (int)from->itemsize, .simd = tb_cpu.has_vectors};
    return run_kernel(&job, kernel);
}
