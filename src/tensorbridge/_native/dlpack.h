/* The parts of the DLPack 1.x ABI that we use. tests/core/test_dlpack.py checks them against the upstream header. */
#ifndef TB_DLPACK_H
#define TB_DLPACK_H

#include <stdint.h>

enum { DL_CPU = 1, DL_CUDA = 2 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_COMPLEX = 5, DL_BOOL = 6, DL_CODES = 15 };

typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_legacy {
    dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_legacy *);
} dl_legacy;

typedef struct dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_versioned *);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

/* The function table in a type's __dlpack_c_exchange_api__ capsule. */
typedef struct {
    uint32_t major, minor;
    void *older_table, *allocate, *export_managed;
    int (*import_managed)(dl_versioned *tensor, void **object);
    int (*describe)(void *object, dl_tensor *tensor);
    int (*current_work_stream)(int32_t device_type, int32_t device_id, void **stream);
} dl_exchange;

#endif
