/* Dense loops that cast or swap bytes. The compiler vectorises them: on x86 twice, the second time for AVX2. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "copy.h"
#include "vectors.h"

#define LOOP(name, attribute, from, to, value, wrong)                    \
    attribute static bool name(char *dst, const char *src, intptr_t n) { \
        unsigned failed = 0;                                             \
        for (intptr_t i = 0; i < n; i++) {                               \
            from x;                                                      \
            memcpy(&x, src + i * sizeof x, sizeof x);                    \
            failed |= (wrong);                                           \
            to y = (value);                                              \
            memcpy(dst + i * sizeof y, &y, sizeof y);                    \
        }                                                                \
        return failed;                                                   \
    }

#ifdef TB_AVX2
#define DEFINE(name, ...) LOOP(name, , __VA_ARGS__) LOOP(name##_simd, TB_SIMD, __VA_ARGS__)
#define QUICKEST(name) name##_simd
#else
#define DEFINE(name, ...) LOOP(name, , __VA_ARGS__)
#define QUICKEST(name) name
#endif
#define BOTH(name) {name, QUICKEST(name)}

DEFINE(swap2, uint16_t, uint16_t, __builtin_bswap16(x), 0)
DEFINE(swap4, uint32_t, uint32_t, __builtin_bswap32(x), 0)
DEFINE(swap8, uint64_t, uint64_t, __builtin_bswap64(x), 0)

#ifdef TB_AVX2
/* For where memcpy's `rep movsb` is slow: on freshly mapped pages, and see tb_move. */
TB_SIMD bool tb_move_vectors(char *dst, const char *src, intptr_t n) {
    intptr_t i = n < 16 * LINE ? 0 : to_next_line(dst);
    if (i) memcpy(dst, src, LINE);
    for (; i + 64 <= n; i += 64) {
        wide low = load_wide(src + i), high = load_wide(src + i + 32);
        __asm__("" : "+x"(low), "+x"(high)); /* or the compiler calls memcpy after all */
        store_wide(dst + i, low);
        store_wide(dst + i + 32, high);
    }
    memcpy(dst + i, src + i, n - i);
    return false;
}

/* Whole cache lines go straight to memory. An ordinary store would first read the line that it replaces. */
TB_SIMD void tb_stream(char *dst, const char *src, intptr_t n) {
    intptr_t i = TB_MIN(n, to_next_line(dst));
    if (i) memcpy(dst, src, i);
    for (; i + LINE <= n; i += LINE) {
        _mm256_stream_si256((__m256i *)(dst + i), load_wide(src + i));
        _mm256_stream_si256((__m256i *)(dst + i + 32), load_wide(src + i + 32));
    }
    if (i < n) memcpy(dst + i, src + i, n - i);
}

void tb_end_streams(void) { _mm_sfence(); }
#endif

/* From 2 KiB glibc uses `rep movsb`. On AMD's Zen 3 that gains nothing at best, and takes 15 times as long when the
 * destination is 1 to 31 bytes further into its page than the source, as a neighbour on the heap often is. */
bool tb_move(char *dst, const char *src, intptr_t n) {
#ifdef TB_AVX2
    if (n >= 2048 && tb_cpu.is_amd && tb_cpu.has_vectors) return tb_move_vectors(dst, src, n);
#endif
    memcpy(dst, src, n);
    return false;
}

tb_convert tb_swap(int unit, bool simd) {
    static const tb_convert swaps[][2] = {BOTH(swap2), BOTH(swap4), BOTH(swap8)};
    return swaps[unit / 4][simd];
}

TB_INLINE float from_bfloat16(uint16_t x) {
    uint32_t bits = (uint32_t)x << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

TB_INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

/* Rounds to nearest even, and gives NaN the payload that ml_dtypes gives it. */
TB_INLINE uint16_t to_bfloat16(uint32_t bits) {
    uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (bits & 0x7fffffff) > 0x7f800000 ? (bits >> 16 & 0x8000) | 0x7fc0 : rounded;
}

/* Integers wrap, so one loop serves the signed and the unsigned result of each width. */
#define FROM_INTEGER(X, name, type, value) \
    X(name, int8, type, uint8_t, value, 0)   \
    X(name, int16, type, uint16_t, value, 0) \
    X(name, int32, type, uint32_t, value, 0) \
    X(name, int64, type, uint64_t, value, 0) \
    X(name, float32, type, float, value, 0)  \
    X(name, float64, type, double, value, 0) \
    X(name, bool_, type, uint8_t, x != 0, 0)

/* These fit a float exactly, so going through one rounds only once. */
#define SHORT_INTEGERS(Y, X) \
    Y(X, bool_, uint8_t, x != 0) Y(X, int8, int8_t, x) Y(X, uint8, uint8_t, x) Y(X, int16, int16_t, x) Y(X, uint16, uint16_t, x)
#define TO_BFLOAT16(X, name, type, value) X(name, bfloat16, type, uint16_t, to_bfloat16(bits_of(value)), 0)

/* Out of range, C leaves the result undefined, so those arrays are left to NumPy. */
#define INSIDE(type, low, high) ((x > (type)(low)) & (x < (type)(high)))
#define TO_INTEGER(X, name, type, target, via, to, low, high) \
    X(name, target, type, to, (to)(via)(INSIDE(type, low, high) ? x : 0), !INSIDE(type, low, high))
#define FROM_FLOAT(X, name, type)                                         \
    TO_INTEGER(X, name, type, int8, int32_t, int8_t, -129, 128)           \
    TO_INTEGER(X, name, type, uint8, int32_t, uint8_t, -1, 256)           \
    TO_INTEGER(X, name, type, int16, int32_t, int16_t, -32769, 32768)     \
    TO_INTEGER(X, name, type, uint16, int32_t, uint16_t, -1, 65536)       \
    TO_INTEGER(X, name, type, int32, int32_t, int32_t, -0x1p31, 0x1p31)   \
    TO_INTEGER(X, name, type, uint32, int64_t, uint32_t, -1, 0x1p32)      \
    TO_INTEGER(X, name, type, int64, int64_t, int64_t, -0x1p63, 0x1p63)   \
    TO_INTEGER(X, name, type, uint64, uint64_t, uint64_t, -1, 0x1p64)     \
    X(name, bool_, type, uint8_t, x != 0, 0)

#define CASTS(X)                                                            \
    FROM_INTEGER(X, bool_, uint8_t, x != 0)                                 \
    FROM_INTEGER(X, int8, int8_t, x)                                        \
    FROM_INTEGER(X, uint8, uint8_t, x)                                      \
    FROM_INTEGER(X, int16, int16_t, x)                                      \
    FROM_INTEGER(X, uint16, uint16_t, x)                                    \
    FROM_INTEGER(X, int32, int32_t, x)                                      \
    FROM_INTEGER(X, uint32, uint32_t, x)                                    \
    FROM_INTEGER(X, int64, int64_t, x)                                      \
    FROM_INTEGER(X, uint64, uint64_t, x)                                    \
    SHORT_INTEGERS(TO_BFLOAT16, X)                                          \
    FROM_FLOAT(X, float32, float)                                           \
    FROM_FLOAT(X, float64, double)                                          \
    X(float32, float64, float, double, x, 0)                                \
    X(float64, float32, double, float, x, 0)                                \
    X(bfloat16, float32, uint16_t, float, from_bfloat16(x), 0)              \
    X(float32, bfloat16, uint32_t, uint16_t, to_bfloat16(x), 0)

#define CHECKED_CASTS(X)                                                    \
    X(int64, int32, int64_t, uint32_t, x, ((uint64_t)x + 0x80000000u) >> 32) \
    X(uint64, uint32, uint64_t, uint32_t, x, x >> 32)                       \
    X(float64, float32, double, float, x, (fabs(x) > FLT_MAX) & (fabs(x) <= DBL_MAX))

#define DEFINE_CAST(a, b, ...) DEFINE(a##_to_##b, __VA_ARGS__)
#define DEFINE_CHECKED(a, b, ...) DEFINE(checked_##a##_to_##b, __VA_ARGS__)
CASTS(DEFINE_CAST)
CHECKED_CASTS(DEFINE_CHECKED)

#ifdef TB_VECTORS
#define FLOATS (4 * WIDE_LANES) /* in a register */

/* Each of these converts one register. The hardware quiets a signalling NaN and NumPy may not, so those arrays are left
 * to NumPy: the result is negative for each item that is one. */
TB_SIMD TB_INLINE float16_bits widen_register(char *dst, const char *src) {
    float16_bits x;
    memcpy(&x, src, sizeof x);
    store_wide(dst, (wide)widen_floats(x));
    return (0x7c00 - (x & 0x7fff)) & ((x & 0x7fff) - 0x7e00);
}

TB_SIMD TB_INLINE float32_bits narrow_register(char *dst, const char *src) {
    float32_bits x = (float32_bits)load_wide(src);
    float16_bits y = narrow_floats(x);
    memcpy(dst, &y, sizeof y);
    return (0x7f800000 - (x & 0x7fffffff)) & ((x & 0x7fffffff) - 0x7fc00000);
}

#define REGISTER_LOOP(signalling, convert, from_size, to_size)                                            \
    intptr_t i = 0;                                                                                       \
    for (; i + FLOATS <= n; i += FLOATS) signalling |= convert(dst + to_size * i, src + from_size * i);   \
    if (i < n) {                                                                                          \
        char from[from_size * FLOATS] = {0}, to[to_size * FLOATS];                                        \
        memcpy(from, src + from_size * i, from_size * (n - i));                                           \
        signalling |= convert(to, from);                                                                  \
        memcpy(dst + to_size * i, to, to_size * (n - i));                                                 \
    }

TB_SIMD static bool float16_to_float32(char *dst, const char *src, intptr_t n) {
    float16_bits signalling = {0};
    REGISTER_LOOP(signalling, widen_register, 2, 4)
    return !is_zero((wide)widen_floats(signalling < 0));
}

TB_SIMD static bool float32_to_float16(char *dst, const char *src, intptr_t n) {
    float32_bits signalling = {0};
    REGISTER_LOOP(signalling, narrow_register, 4, 2)
    return !is_zero((wide)(signalling < 0));
}

#define DEFINE_TO_FLOAT16(unused, name, type, value)                                      \
    TB_SIMD static bool name##_to_float16(char *dst, const char *src, intptr_t n) {       \
        float block[512]; /* stays in the first-level cache */                            \
        for (intptr_t i = 0; i < n; i += 512) {                                           \
            intptr_t count = TB_MIN(512, n - i);                                          \
            if (QUICKEST(name##_to_float32)((char *)block, src + i * sizeof(type), count)) \
                return true;                                                              \
            to_halves(dst + 2 * i, block, count);                                         \
        }                                                                                 \
        return false;                                                                     \
    }
#define LIST_TO_FLOAT16(unused, name, ...) {#name, "float16", false, {NULL, name##_to_float16}},

TB_SIMD TB_INLINE void to_halves(char *dst, const float *src, intptr_t n) {
    intptr_t i = 0;
    for (; i + FLOATS <= n; i += FLOATS) narrow_register(dst + 2 * i, (const char *)(src + i));
    if (i < n) float32_to_float16(dst + 2 * i, (const char *)(src + i), n - i);
}

/* Rounds to odd, after which a second rounding, to fewer bits, gives what one would. NaNs are left to NumPy. */
TB_INLINE float to_odd_float(uint64_t bits) {
    const uint64_t dropped = (1u << 29) - 1;
    bits = (bits | ((bits & dropped) + dropped)) & ~dropped;
    double value;
    memcpy(&value, &bits, 8);
    return (float)value;
}
LOOP(QUICKEST(odd_to_float32), TB_SIMD, uint64_t, float, to_odd_float(x), x << 1 > 0xffe0000000000000u)

SHORT_INTEGERS(DEFINE_TO_FLOAT16, )
DEFINE_TO_FLOAT16(, int32, int32_t, ) /* an integer that a float rounds is infinite in float16 either way */
DEFINE_TO_FLOAT16(, int64, int64_t, )
DEFINE_TO_FLOAT16(, odd, double, )
#endif

#define LIST_CAST(a, b, ...) {#a, #b, false, BOTH(a##_to_##b)},
#define LIST_CHECKED(a, b, ...) {#a, #b, true, BOTH(checked_##a##_to_##b)},
static const struct {
    const char *from, *to;
    bool checked;
    tb_convert loops[2];
} casts[] = {
    CASTS(LIST_CAST) CHECKED_CASTS(LIST_CHECKED)
#ifdef TB_VECTORS
    {"float16", "float32", false, {NULL, float16_to_float32}},
    {"float32", "float16", false, {NULL, float32_to_float16}},
    {"float64", "float16", false, {NULL, odd_to_float16}},
    SHORT_INTEGERS(LIST_TO_FLOAT16, ) LIST_TO_FLOAT16(, int32, ) LIST_TO_FLOAT16(, int64, )
#endif
};

int tb_cast_count(void) { return sizeof casts / sizeof *casts; }

tb_convert tb_cast(int index, bool simd) { return casts[index].loops[simd]; }

int tb_find_cast(const char *from, const char *to, bool checked) {
    if (!strcmp(from, "bool")) from = "bool_";
    if (!strcmp(to, "bool")) to = "bool_";
    if (!checked && to[0] == 'u' && !strstr(from, "float")) to++;
    for (int i = 0; i < tb_cast_count(); i++)
        if (casts[i].checked == checked && !strcmp(casts[i].from, from) && !strcmp(casts[i].to, to))
            return tb_cast(i, tb_cpu.has_vectors) ? i : -1;
    return -1;
}
