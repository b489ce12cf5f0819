// What lies between the matrix products of a layer. All of it is bound by memory, so threads move 16 bytes at a time.
#include "block.cuh"
#include "params.cuh"

// Eight neighbours in a row, widened for arithmetic.
struct Eight {
    float at[8];
};

DEVICE Eight load_eight(const half_t* from) {
    const Vec16 packed = load16(from);
    Eight x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const Float2 pair = unpack_pair(packed.words[i]);
        x.at[2 * i] = pair.x;
        x.at[2 * i + 1] = pair.y;
    }
    return x;
}

DEVICE Eight load_eight(const float* from) {
    const Vec16 low = load16(from), high = load16(from + 4);
    Eight x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        x.at[i] = float_from_bits(low.words[i]);
        x.at[i + 4] = float_from_bits(high.words[i]);
    }
    return x;
}

DEVICE void store_eight(half_t* to, const Eight& x) {
    Vec16 packed;
#pragma unroll
    for (int i = 0; i < 4; ++i) packed.words[i] = pack_pair(x.at[2 * i], x.at[2 * i + 1]);
    store16(to, packed);
}

DEVICE void store_eight(float* to, const Eight& x) {
    Vec16 low, high;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        low.words[i] = float_bits(x.at[i]);
        high.words[i] = float_bits(x.at[i + 4]);
    }
    store16(to, low);
    store16(to + 4, high);
}

// Looks up each row's token. One that another rank holds gives zeros, for the all-reduce to fill. Grid: (row).
KERNEL(embed, ROW_THREADS, EmbedParams) {
    const Row row = p.rows[blockIdx.x];
    const u32 token = row.slot == NONE ? NONE : p.tokens[u64(row.slot) * p.sequence_tokens + row.position];
    // A token below `first_token` wraps around, and so is out of range too.
    const u32 entry = token - p.first_token;
    float* out = p.out + u64(blockIdx.x) * p.stride;
    for (u32 column = 8 * threadIdx.x; column < p.stride; column += 8 * ROW_THREADS) {
        const Eight x = entry < p.token_count ? load_eight(p.table + u64(entry) * p.stride + column) : Eight{};
        store_eight(out + column, x);
    }
}

// residual += delta; out = RMSNorm(residual) * weight. Grid: (row). Shared memory: a float for each warp.
KERNEL(add_norm, ROW_THREADS, NormParams) {
    const u64 row = u64(blockIdx.x) * p.stride;
    float squares = 0;
    for (u32 column = 8 * threadIdx.x; column < p.stride; column += 8 * ROW_THREADS) {
        Eight x = load_eight(p.residual + row + column);
        if (p.delta) {
            const Eight delta = load_eight(p.delta + row + column);
#pragma unroll
            for (int i = 0; i < 8; ++i) x.at[i] += delta.at[i];
            store_eight(p.residual + row + column, x);
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) squares += x.at[i] * x.at[i];
    }
    squares = block_reduce<ROW_THREADS>(squares, Sum{}, shared_memory<float>());
    const float scale = fast_rsqrt(squares / p.width + p.epsilon);

    // Each thread reads back what it wrote, from cache, so that a row may be of any width.
    for (u32 column = 8 * threadIdx.x; column < p.stride; column += 8 * ROW_THREADS) {
        Eight x = load_eight(p.residual + row + column);
        const Eight weight = load_eight(p.weight + column);
#pragma unroll
        for (int i = 0; i < 8; ++i) x.at[i] = x.at[i] * scale * weight.at[i];
        store_eight(p.out + row + column, x);
    }
}

// out = silu(gate) * up. Grid: (row, 8 * ROW_THREADS columns).
KERNEL(silu_multiply, ROW_THREADS, GateParams) {
    const u32 column = 8 * (blockIdx.y * ROW_THREADS + threadIdx.x);
    if (column >= p.stride) return;
    const u64 row = u64(blockIdx.x) * p.stride;
    Eight x = load_eight(p.gate_up + 2 * row + column);
    const Eight up = load_eight(p.gate_up + 2 * row + p.stride + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        x.at[i] = __fdividef(x.at[i], 1 + __expf(-x.at[i])) * up.at[i];
        // This is where a model trained in bfloat16 is likeliest to outgrow float16.
        if (!HALF_IS_BF16) x.at[i] = fminf(fmaxf(x.at[i], -65504.0f), 65504.0f);
    }
    store_eight(p.out + row + column, x);
}

// Rotates a row's queries in place, and writes its rotated keys and its values to their page.
// Grid: (row). Shared memory: head_dim floats.
KERNEL(rotate_and_store, ROW_THREADS, RotateParams) {
    const Row row = p.rows[blockIdx.x];
    if (row.slot == NONE) return;
    const u32 page = p.page_tables[u64(row.slot) * p.sequence_pages + row.position / PAGE_TOKENS];

    // Every head turns by the same angles. They reach 1e5 radians and more, where the fast sine is of no use.
    const u32 pairs = p.head_dim / 2;
    float *cosines = shared_memory<float>(), *sines = cosines + pairs;
    if (threadIdx.x < pairs) {
        sincosf(float(row.position) * p.inverse_frequencies[threadIdx.x], &sines[threadIdx.x], &cosines[threadIdx.x]);
    }
    sync_block();

    // A thread takes eight pairs (i, i + pairs) of one head.
    const u32 all_heads = p.heads + 2 * p.kv_heads, threads_a_head = pairs / 8;
    for (u32 item = threadIdx.x; item < all_heads * threads_a_head; item += ROW_THREADS) {
        const u32 head = item / threads_a_head, column = item % threads_a_head * 8;
        const bool is_value = head >= p.heads + p.kv_heads;
        half_t* place = p.qkv + (u64(blockIdx.x) * all_heads + head) * p.head_dim;
        Eight low = load_eight(place + column), high = load_eight(place + pairs + column);
        if (!is_value) {
            const Eight cosine = load_eight(cosines + column), sine = load_eight(sines + column);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float x = low.at[i], y = high.at[i];
                low.at[i] = x * cosine.at[i] - y * sine.at[i];
                high.at[i] = y * cosine.at[i] + x * sine.at[i];
            }
        }
        if (head >= p.heads) {
            const u32 kv_head = head - p.heads - is_value * p.kv_heads;
            const u64 plane = (u64(page) * p.kv_heads + kv_head) * 2 + is_value;
            place = p.pages + (plane * PAGE_TOKENS + row.position % PAGE_TOKENS) * p.head_dim;
        }
        store_eight(place + column, low);
        store_eight(place + pairs + column, high);
    }
}
