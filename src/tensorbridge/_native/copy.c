/* Plans a strided copy and runs it tile by tile.
 *
 * Axes are sorted by the destination's strides and merged. Short inner axes fold into a cell. The next
 * axis is the `run`, dense in the destination; the one on which the source is densest is the `cross`.
 * A tile spans both, so each cache line is fetched once. It is gathered, then swapped, then cast.
 */
#include <stdlib.h>
#include <string.h>

#include "copy.h"

#define TILE_BYTES (1 << 14)            /* half of the first-level cache */
#define TRANSPOSE_TILE_BYTES (1 << 17)  /* long enough on both sides for the hardware to prefetch */
#define DIRECT_BYTES (1 << 21)          /* a huge page, so that threads do not fault on the same one */
#define SHUFFLE_FROM_PARTS 2048         /* below this, planning a shuffle costs more than it saves */
#define PREFETCH_FROM_BYTES (1 << 21)
#define STREAM_FROM_BYTES (1 << 22)
#define LINE 64

typedef struct { intptr_t n, src, dst; } axis;

typedef struct {
    const tb_job *job;
    char *dst;
    const char *src, *src_end;
    axis outer[TB_MAX_AXES], cross, run;
    int outer_count;
    tb_cell cell;
    intptr_t cell_items;
    tb_convert swap, cast, move;
    bool dense, crossed, shuffled, transposed, buffered, prefetched;
    intptr_t tile_rows, tile_cells, cross_tiles, run_tiles, pitch;
    intptr_t tiles, batch, next; /* threads take `batch` tiles at a time from `next` */
    bool failed;
    tb_shuffle shuffle;
} plan;

static intptr_t divide_up(intptr_t a, intptr_t b) { return (a + b - 1) / b; }

static bool move_bytes(char *dst, const char *src, intptr_t bytes) {
    memcpy(dst, src, bytes);
    return false;
}

/* Innermost first. Returns -1 for an empty array. */
static int merged_axes(const tb_job *job, axis *axes) {
    int count = 0, merged = 0;
    for (int d = 0; d < job->ndim; d++) {
        axis next = {job->shape[d], job->src_strides[d], job->dst_strides[d]};
        if (next.n == 0) return -1;
        if (next.n == 1) continue;
        int at = count++;
        for (; at && labs(axes[at - 1].dst) > labs(next.dst); at--) axes[at] = axes[at - 1];
        axes[at] = next;
    }
    for (int d = 1; d < count; d++) {
        axis *inner = &axes[merged];
        if (axes[d].src == inner->src * inner->n && axes[d].dst == inner->dst * inner->n) inner->n *= axes[d].n;
        else axes[++merged] = axes[d];
    }
    if (!count) axes[0] = (axis){1, job->src_size, job->dst_size};
    return merged + 1;
}

/* Whether `inner` is too short to be a good loop, and if so adds it to the cell. */
static bool fold(plan *p, axis inner, axis outer) {
    tb_cell *cell = &p->cell;
    intptr_t bytes = inner.n * cell->bytes;
    if (outer.dst != inner.dst * inner.n) return false;
    if (cell->parts == 1 && inner.src == cell->bytes) {
        if (bytes > 256) return false;
    } else {
        bool compact = labs(inner.src) * inner.n <= LINE, narrow = bytes < 16 || inner.n <= 4;
        if (bytes > LINE || !(compact || narrow)) return false;
        for (int i = 1; i < inner.n; i++)
            for (int part = 0; part < cell->parts; part++)
                cell->offsets[i * cell->parts + part] = cell->offsets[part] + i * inner.src;
        cell->parts *= (int)inner.n;
    }
    cell->bytes = bytes;
    p->cell_items *= inner.n;
    return true;
}

static void choose_axes(plan *p, const axis *axes, int count) {
    int run = 0, cross = -1;
    p->cell.bytes = p->job->src_size, p->cell.parts = 1, p->cell.offsets[0] = 0, p->cell_items = 1;
    while (run + 1 < count && fold(p, axes[run], axes[run + 1])) run++;
    p->run = axes[run];
    p->dense = p->cell.parts == 1 && p->run.src == p->cell.bytes;
    for (int d = run + 1; d < count && !p->dense; d++)
        if (axes[d].src && labs(axes[d].src) < labs(axes[cross < 0 ? run : cross].src)) cross = d;
    p->crossed = cross >= 0;
    if (!p->crossed) cross = run + 1; /* only to take several short rows at once */
    p->cross = cross < count ? axes[cross] : (axis){1, 0, 0};
    if (p->crossed && p->cross.src < 0) {
        p->src += (p->cross.n - 1) * p->cross.src, p->dst += (p->cross.n - 1) * p->cross.dst;
        p->cross.src *= -1, p->cross.dst *= -1;
    }
    p->outer_count = 0;
    for (int d = run + 1; d < count; d++)
        if (d != cross) p->outer[p->outer_count++] = axes[d];
}

static void choose_loop(plan *p, intptr_t items) {
    intptr_t size = p->cell.bytes;
    bool square = p->cell.parts == 1 && (size <= 4 || size == 8);
    p->transposed = p->job->simd && p->crossed && square && p->cross.src == size &&
                    TB_MIN(p->cross.n, p->run.n) * size >= 16;
    p->shuffled = p->job->simd && !p->dense && !p->transposed &&
                  items * p->cell.parts >= SHUFFLE_FROM_PARTS * p->cell_items &&
                  tb_plan_shuffle(&p->shuffle, &p->cell, p->run.src, p->run.n);
}

/* Tiles of nearly equal length, so that the last is never a sliver. */
static intptr_t split(intptr_t n, intptr_t most, intptr_t *tiles) {
    *tiles = divide_up(n, TB_MAX(most, 1));
    intptr_t length = divide_up(n, *tiles);
    if (*tiles > 1 && most >= 64) length = divide_up(length, 32) * 32;
    *tiles = divide_up(n, length);
    return length;
}

static void choose_tiles(plan *p, intptr_t items) {
    intptr_t size = p->cell.bytes, total = items * p->job->src_size, rows, cells;
    bool converts = p->swap || p->cast, wide = p->crossed && p->cross.n * p->cross.src > 2 * LINE;
    /* A dense source goes straight through one stage; anything more needs somewhere in between. */
    p->buffered = p->dense ? p->swap && p->cast : converts;
    p->prefetched = wide && total >= PREFETCH_FROM_BYTES;
    if (wide) {
        /* Writing across rows a power of two apart would keep evicting the same few cache lines. */
        p->buffered |= p->prefetched || (p->transposed && p->cross.dst % 1024 == 0 && total > TILE_BYTES);
        intptr_t budget = p->prefetched ? TRANSPOSE_TILE_BYTES : TILE_BYTES, side = 1;
        while (4 * side * side * size <= budget) side *= 2;
        cells = TB_MIN(p->run.n, TB_MAX(side, budget / size / p->cross.n));
        if (!p->transposed && !p->prefetched) cells = TB_MIN(cells, 64);
        rows = budget / size / cells;
    } else if (p->crossed) {
        rows = p->cross.n;
        cells = TILE_BYTES / TB_MAX(rows * size, TB_MIN(labs(p->run.src), 2 * LINE));
    } else {
        intptr_t share = p->job->threads > 1 ? total / (4 * p->job->threads) : total;
        intptr_t budget = p->dense && !p->buffered ? TB_MIN(DIRECT_BYTES, TB_MAX(TILE_BYTES, share)) : TILE_BYTES;
        cells = TB_MIN(p->run.n, budget / size);
        rows = budget / size / cells;
    }
    p->tile_rows = split(p->cross.n, rows, &p->cross_tiles);
    p->tile_cells = split(p->run.n, cells, &p->run_tiles);
    p->pitch = p->tile_cells * size;
    if (wide) p->pitch = (divide_up(p->pitch, LINE) | 1) * LINE; /* an odd number of lines spreads over the cache */
    p->tiles = p->cross_tiles * p->run_tiles;
    for (int d = 0; d < p->outer_count; d++) p->tiles *= p->outer[d].n;
    intptr_t written = items * p->job->dst_size;
    p->batch = divide_up(p->tiles, TB_MAX(written / (2 * DIRECT_BYTES), 4 * p->job->threads));
}

static void gather_tile(const plan *p, char *dst, intptr_t pitch, const char *src, intptr_t rows, intptr_t cells) {
#ifdef TB_X86
    if (p->transposed && TB_MIN(rows, cells) * p->cell.bytes >= 16) {
        tb_transpose(dst, pitch, src, p->run.src, rows, cells, (int)p->cell.bytes);
        return;
    }
#endif
    intptr_t size = p->cell.bytes, last = TB_MAX(0, (rows - 1) * p->cross.src) + TB_MAX(0, (cells - 1) * p->run.src);
    bool padded = p->cell.parts == 1 && size < 16 && (size & (size - 1)) && p->src_end - src >= last + 16;
    for (intptr_t row = 0; row < rows; row++, dst += pitch, src += p->cross.src) {
#ifdef TB_X86
        if (p->shuffled) {
            tb_gather_shuffled(dst, src, cells, p->run.src, &p->cell, &p->shuffle, p->src_end);
            continue;
        }
#endif
        (padded ? tb_gather_padded : tb_gather)(dst, src, cells, p->run.src, &p->cell);
    }
}

/* The source lines of a tile lie far apart, where the hardware will not guess them. */
static void gather_ahead(const plan *p, char *dst, intptr_t pitch, const char *src, intptr_t rows, intptr_t cells) {
    intptr_t band = p->transposed ? TB_MAX(8, 32 / p->cell.bytes & -4) : TB_MAX(8, 96 / p->cell.bytes), span = rows * p->cross.src;
    for (intptr_t at = 0, count; at < cells; at += count) {
        count = cells - at < 2 * band ? cells - at : band;
        intptr_t from = at + count, to = TB_MIN(cells, from + band);
        for (intptr_t cell = from; cell < to; cell++)
            for (intptr_t byte = 0; byte < span; byte += TB_MAX(LINE, p->cross.src))
                __builtin_prefetch(src + cell * p->run.src + byte, 0, 2);
        gather_tile(p, dst + at * p->cell.bytes, pitch, src + at * p->run.src, rows, count);
    }
}

/* Returns true if a value was out of range. */
static bool copy_tile(const plan *p, char *dst, const char *src, intptr_t rows, intptr_t cells, char *buffer) {
    intptr_t pitch = p->cross.src, bytes = cells * p->cell.bytes, items = cells * p->cell_items;
    if (!p->dense) {
        pitch = buffer ? p->pitch : p->cross.dst;
        (p->prefetched ? gather_ahead : gather_tile)(p, buffer ? buffer : dst, pitch, src, rows, cells);
        if (!buffer) return false;
        src = buffer;
    }
    if (pitch == bytes && p->cross.dst == items * p->job->dst_size) bytes *= rows, items *= rows, rows = 1;
    for (intptr_t row = 0; row < rows; row++) {
        const char *from = src + row * pitch;
        char *to = dst + row * p->cross.dst;
        if (p->swap) {
            char *swapped = !p->cast ? to : buffer + p->tile_rows * p->pitch;
            p->swap(swapped, from, bytes / p->job->swap);
            from = swapped;
        }
        if (p->cast && p->cast(to, from, items * p->job->lanes)) return true;
        if (!p->cast && !p->swap) p->move(to, from, bytes);
    }
    return false;
}

static bool copy_tiles(const plan *p, intptr_t first, intptr_t last, char *buffer) {
    for (intptr_t tile = first; tile < last; tile++) {
        intptr_t rest = tile / p->run_tiles, cell = tile % p->run_tiles * p->tile_cells;
        intptr_t row = rest % p->cross_tiles * p->tile_rows;
        const char *src = p->src + cell * p->run.src + row * p->cross.src;
        char *dst = p->dst + cell * p->run.dst + row * p->cross.dst;
        rest /= p->cross_tiles;
        for (int d = 0; d < p->outer_count; rest /= p->outer[d++].n) {
            src += rest % p->outer[d].n * p->outer[d].src;
            dst += rest % p->outer[d].n * p->outer[d].dst;
        }
        intptr_t rows = TB_MIN(p->tile_rows, p->cross.n - row), cells = TB_MIN(p->tile_cells, p->run.n - cell);
        if (copy_tile(p, dst, src, rows, cells, buffer)) return true;
    }
    return false;
}

static void *work(void *argument) {
    plan *p = argument;
    _Alignas(LINE) char small[2 * TILE_BYTES];
    size_t bytes = p->buffered ? p->tile_rows * p->pitch * (p->swap && p->cast ? 2 : 1) : 0;
    char *large = bytes > sizeof small ? malloc(bytes + LINE) : NULL;
    char *buffer = large ? large + (-(uintptr_t)large & (LINE - 1)) : bytes ? small : NULL;
    bool failed = bytes > sizeof small && !large;
    while (!failed && !__atomic_load_n(&p->failed, __ATOMIC_RELAXED)) {
        intptr_t first = __atomic_fetch_add(&p->next, p->batch, __ATOMIC_RELAXED);
        if (first >= p->tiles) break;
        failed = copy_tiles(p, first, TB_MIN(p->tiles, first + p->batch), buffer);
    }
    if (failed) __atomic_store_n(&p->failed, true, __ATOMIC_RELAXED);
    free(large);
    return NULL;
}

bool tb_copy(const tb_job *job) {
    axis axes[TB_MAX_AXES];
    plan p; /* not zeroed: the shuffle table is large, and small copies notice */
    int count = merged_axes(job, axes);
    if (count < 0) return true;
    if (axes[0].dst != job->dst_size) return false;

    intptr_t items = 1;
    p.job = job, p.src = job->src, p.dst = job->dst, p.next = 0, p.failed = false;
    p.src_end = job->src + job->src_size;
    for (int d = 0; d < count; d++) {
        items *= axes[d].n;
        p.src_end += TB_MAX(0, (axes[d].n - 1) * axes[d].src);
    }
    p.swap = job->swap ? tb_swap(job->swap, job->simd) : NULL;
    p.cast = job->cast >= 0 ? tb_cast(job->cast, job->simd) : NULL;
    if (job->cast >= 0 && !p.cast) return false;
    p.move = move_bytes;
#ifdef TB_X86
    if (job->simd && items * job->src_size >= STREAM_FROM_BYTES) p.move = tb_stream;
#endif
    choose_axes(&p, axes, count);
    choose_loop(&p, items);
    if (items * job->src_size <= TILE_BYTES && !p.outer_count && !p.dense && !p.swap && !p.cast) {
        gather_tile(&p, p.dst, p.cross.dst, p.src, p.cross.n, p.run.n); /* one tile, so nothing to divide up */
        return true;
    }
    choose_tiles(&p, items);
    tb_run_threads(work, &p, (int)TB_MIN(job->threads, p.tiles), items * job->dst_size < DIRECT_BYTES);
    return !p.failed;
}
