// What lies between the matrix products of a layer. All of it is bound by memory, so threads move 16 bytes at a time.
#include "block.cuh"
#include "fp8.cuh"

// Looks up each row's token. One that another rank holds gives zeros, for the all-reduce to fill. Grid: (row).
KERNEL(embed, ROW_THREADS, EmbedParams) {
    const u32 entry = find_entry(p);
    const half_t* table = reinterpret_cast<const half_t*>(p.table.bytes);
    float* out = p.out + u64(blockIdx.x) * p.stride;
    for (u32 column = 8 * threadIdx.x; column < p.stride; column += 8 * ROW_THREADS) {
        const Eight x = entry < p.token_count ? load_eight(table + u64(entry) * p.stride + column) : Eight{};
        store_eight(out + column, x);
    }
}

// Grid: (row).
KERNEL(add_positions, ROW_THREADS, PositionParams) {
    const Row row = p.rows[blockIdx.x];
    float* out = p.out + u64(blockIdx.x) * p.stride;
    for (u32 column = 8 * threadIdx.x; column < p.stride; column += 8 * ROW_THREADS) {
        Eight x = load_eight(out + column) + load_eight(p.positions + u64(row.position) * p.stride + column);
        if (p.segments) x = x + load_eight(p.segments + row.segment * p.stride + column);
        store_eight(out + column, x);
    }
}

// residual += delta; out = norm(residual). Grid: (row). Shared memory: a float for each warp.
//
// A thread keeps its first eight columns in registers, and reads any more back from cache.
KERNEL(add_norm, NORM_THREADS, NormParams) {
    float* residual = p.residual + u64(blockIdx.x) * p.stride;
    const u32 own = 8 * threadIdx.x;
    const Eight own_weight = own < p.stride ? load_eight(p.weight + own) : Eight{};
    Eight first = {};
    const auto for_each_eight = [&](auto visit) {
        if (own < p.stride) visit(own, first);
        for (u32 column = own + 8 * NORM_THREADS; column < p.stride; column += 8 * NORM_THREADS) {
            Eight x = load_eight(residual + column);
            visit(column, x);
        }
    };
    const auto mean_of = [&](float sum) {
        return block_reduce<NORM_THREADS>(sum, Sum{}, shared_memory<float>()) / p.width;
    };

    if (own < p.stride) first = load_eight(residual + own);
    float sum = 0, squares = 0;
    for_each_eight([&](u32 column, Eight& x) {
        if (p.delta) {
            x = x + load_eight(p.delta + u64(blockIdx.x) * p.stride + column);
            store_eight(residual + column, x);
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) sum += x.at[i], squares += x.at[i] * x.at[i];
    });
    const float mean = p.centred ? mean_of(sum) : 0;
    if (p.centred) {
        squares = 0;
        for_each_eight([&](u32 column, Eight& x) {
#pragma unroll
            for (int i = 0; i < 8; ++i) squares += column + i < p.width ? (x.at[i] - mean) * (x.at[i] - mean) : 0;
        });
    }
    const float scale = fast_rsqrt(mean_of(squares) + p.epsilon);

    for_each_eight([&](u32 column, Eight& x) {
        const Eight weight = column == own ? own_weight : load_eight(p.weight + column);
#pragma unroll
        for (int i = 0; i < 8; ++i) x.at[i] = (x.at[i] - mean) * scale * (weight.at[i] + p.weight_offset);
        if (p.bias) x = x + load_eight(p.bias + column);
        store_eight(p.out + u64(blockIdx.x) * p.stride + column, x);
        if (p.in_place) store_eight(residual + column, x);
    });
}

// values *= factor. Grid: (row, 8 * ROW_THREADS columns).
KERNEL(scale_rows, ROW_THREADS, ScaleParams) {
    const u32 column = 8 * (blockIdx.y * ROW_THREADS + threadIdx.x);
    if (column >= p.stride) return;
    float* values = p.values + u64(blockIdx.x) * p.stride + column;
    Eight x = load_eight(values);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] *= p.factor;
    store_eight(values, x);
}

// Replaces each value by the other, multiplies it by the other or by its sigmoid, or caps it.
// Grid: (row, 8 * ROW_THREADS columns).
KERNEL(map_rows, ROW_THREADS, MapParams) {
    const u32 column = 8 * (blockIdx.y * ROW_THREADS + threadIdx.x);
    if (column >= p.values.stride) return;
    const u64 index = u64(blockIdx.x) * p.values.stride + column;
    Eight x = p.values.floats ? load_eight(p.values.floats + index) : load_eight(p.values.halves + index);
    const Eight others = p.other ? load_eight(p.other + u64(blockIdx.x) * p.other_stride + (p.one_for_a_row ? 0 : column)) : Eight{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float other = p.one_for_a_row ? others.at[0] : others.at[i];
        if (p.operation == MAP_COPY) x.at[i] = other;
        if (p.operation == MAP_MULTIPLY) x.at[i] *= other;
        if (p.operation == MAP_SIGMOID) x.at[i] = times_sigmoid(x.at[i], other);
        if (p.operation == MAP_CAP) x.at[i] = p.cap * tanhf(x.at[i] / p.cap);
    }
    store_eight(p.values, index, x);
}

// Turns eight columns, which start at `column` of their head. `partner` has the columns that they are paired with.
DEVICE Eight rotate(const RotateParams& p, const Eight& x, const Eight& partner, u32 column, const Float2* turns) {
    if (column >= 2 * p.pairs) return x;
    const bool in_second_half = column >= p.pairs;
    Eight turned;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float other = p.interleaved ? x.at[i ^ 1] : partner.at[i];
        const Float2 turn = turns[p.interleaved ? (column + i) / 2 : column + i - in_second_half * p.pairs];
        turned.at[i] = x.at[i] * turn.x + ((p.interleaved ? i % 2 == 1 : in_second_half) ? other : -other) * turn.y;
    }
    return turned;
}

// Norms and rotates a row's queries in place, and writes its keys, treated alike, and its values to their page.
// A head has LANES lanes, each with RUNS runs of eight columns.
// Grid: (row, a head for each LANES threads). Shared memory: two floats for each pair.
template <int LANES, int RUNS> DEVICE void rotate_and_store_heads(const RotateParams& p) {
    const Row row = p.rows[blockIdx.x];
    u8* pool = reinterpret_cast<u8*>(*p.pool);
    if (row.slot == NONE) return;
    const u32 page = p.page_tables[u64(row.slot) * p.sequence_pages + row.position / PAGE_TOKENS];
    const u32 all_heads = p.heads + 2 * p.kv_heads, head = (blockIdx.y * ROW_THREADS + threadIdx.x) / LANES;
    const bool is_value = head >= p.heads + p.kv_heads;
    half_t* place = p.qkv + (u64(blockIdx.x) * all_heads + head) * p.head_dim;
    const auto column_of = [](int run) { return 8 * (run * LANES + threadIdx.x % LANES); };
    const auto is_present = [&](int run) { return head < p.present_heads && column_of(run) < p.head_dim; };
    const auto partner_of = [&](u32 column) {
        return column < p.pairs ? column + p.pairs : column < 2 * p.pairs ? column - p.pairs : column;
    };
    Eight own[RUNS] = {}, partners[RUNS] = {};
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        if (is_present(run)) own[run] = load_eight(place + column_of(run));
        if (is_present(run) && !p.interleaved) partners[run] = load_eight(place + partner_of(column_of(run)));
    }

    // Every head turns by the same angles. They reach 1e5 radians and more, where the fast sine is of no use.
    Float2* turns = shared_memory<Float2>();
    if (threadIdx.x < p.pairs) {
        float sine, cosine;
        const u32 position = p.rows[blockIdx.x].rotary[p.axes[threadIdx.x]];
        sincosf(float(position) * p.inverse_frequencies[threadIdx.x], &sine, &cosine);
        turns[threadIdx.x] = {cosine * p.rotation_scale, sine * p.rotation_scale};
    }
    // It also lets every lane read its partners before any is overwritten.
    sync_block();

    if (p.query_norm) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8 * RUNS; ++i) squares += own[i / 8].at[i % 8] * own[i / 8].at[i % 8];
        const float scale = fast_rsqrt(warp_reduce<LANES>(squares, Sum{}) / p.head_dim + p.epsilon);
        const auto normalise = [&](Eight& x, u32 column) {
            const Eight weight = load_eight((head < p.heads ? p.query_norm : p.key_norm) + column);
#pragma unroll
            for (int i = 0; i < 8; ++i) x.at[i] *= scale * weight.at[i];
        };
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
#pragma unroll
            for (int i = 0; i < 8; ++i) own[run].at[i] *= is_value && p.value_norm ? scale : 1;
            if (!is_present(run) || is_value) continue;
            normalise(own[run], column_of(run));
            if (!p.interleaved) normalise(partners[run], partner_of(column_of(run)));
        }
    }

    const u64 plane = (u64(page) * p.kv_heads + head - p.heads - is_value * p.kv_heads) * 2 + is_value;
    const u64 stored = (plane * PAGE_TOKENS + row.position % PAGE_TOKENS) * p.head_dim;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        if (!is_present(run)) continue;
        const u32 column = column_of(run);
        const Eight x = is_value ? own[run] : rotate(p, own[run], partners[run], column, turns);
        if (head >= p.heads && p.fp8) {
            store_fp8(pool + stored + column, x, is_value ? p.value_factor : p.key_factor);
        } else {
            store_eight((head < p.heads ? place : reinterpret_cast<half_t*>(pool) + stored) + column, x);
        }
    }
}

KERNEL(rotate_and_store, ROW_THREADS, RotateParams) { rotate_and_store_heads<NARROW_HEAD / 8, 1>(p); }
KERNEL(rotate_and_store_wide, ROW_THREADS, RotateParams) { rotate_and_store_heads<WARP, 2>(p); }

// Makes one row of a span's. Grid: (span, 8 * WARP columns).
KERNEL(pool_rows, WARP, PoolParams) {
    const u32 column = 8 * (blockIdx.y * WARP + threadIdx.x);
    if (column >= p.out.stride) return;
    const u32 end = p.span_ends[blockIdx.x], start = blockIdx.x > 0 ? p.span_ends[blockIdx.x - 1] : 0;
    const auto load = [&](u32 row) { return load_eight(p.input + u64(row) * p.out.stride + column); };
    Eight x = load(p.pooling == POOL_LAST ? end - 1 : start);
    if (p.pooling == POOL_MEAN || p.pooling == POOL_MAX) {
#pragma unroll 4
        for (u32 row = start + 1; row < end; ++row) {
            const Eight next = load(row);
#pragma unroll
            for (int i = 0; i < 8; ++i)
                x.at[i] = p.pooling == POOL_MAX ? fmaxf(x.at[i], next.at[i]) : x.at[i] + next.at[i];
        }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] /= p.pooling == POOL_MEAN ? end - start : 1;
    store_eight(p.out, u64(blockIdx.x) * p.out.stride + column, x);
}
