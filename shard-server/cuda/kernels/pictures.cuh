// What only a vision tower needs, and the way of its rows into the decoder.
#pragma once
#include "eight.cuh"

// Turns a row's queries and keys in place. Half a head may be no multiple of eight. Grid: (row, ROW_THREADS pairs).
KERNEL(rotate_halves, ROW_THREADS, TurnParams) {
    const u32 index = blockIdx.y * ROW_THREADS + threadIdx.x, pairs = p.head_dim / 2;
    if (index >= 2 * p.heads * pairs) return;
    half_t* place = p.qkv + (u64(blockIdx.x) * 3 * p.heads + index / pairs) * p.head_dim + index % pairs;
    const float* turn = p.turns + u64(blockIdx.x) * p.head_dim + index % pairs;
    const float x = to_float(place[0]), y = to_float(place[pairs]);
    place[0] = to_half(x * turn[0] - y * turn[pairs]);
    place[pairs] = to_half(y * turn[0] + x * turn[pairs]);
}

// Grid: (output row, 8 * ROW_THREADS columns).
KERNEL(average_rows, ROW_THREADS, AverageParams) {
    const u32 column = 8 * (blockIdx.y * ROW_THREADS + threadIdx.x);
    if (column >= p.stride) return;
    Eight x = {};
    for (u32 row = 0; row < p.run; ++row) x = x + load_eight(p.input + (u64(blockIdx.x) * p.run + row) * p.stride + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] /= p.run;
    store_eight(p.out + u64(blockIdx.x) * p.stride + column, x);
}

// Grid: (row, 8 * ROW_THREADS columns).
KERNEL(embed_rows, ROW_THREADS, EmbeddedParams) {
    const u32 column = 8 * (blockIdx.y * ROW_THREADS + threadIdx.x), source = p.rows[blockIdx.x].embedding;
    if (column >= p.stride || source == NONE) return;
    float* sums = p.sums + u64(blockIdx.x) * p.stride + column;
    const Eight x = load_eight(p.embeddings + u64(source) * p.stride + column);
    store_eight(sums, p.add ? x + load_eight(sums) : x);
}
