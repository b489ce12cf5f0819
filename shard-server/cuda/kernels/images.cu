// The module of a model that makes images or takes pictures: what lies between the products of its transformers and of
// its convolutions.
#include "block.cuh"
#include "eight.cuh"
#include "full_attention.cuh"
#include "pictures.cuh"

// sums += gate * delta. Grid: (row, 8 * ROW_THREADS columns).
KERNEL(add_gated, ROW_THREADS, GatedSumParams) {
    const u32 column = 8 * (blockIdx.y * ROW_THREADS + threadIdx.x);
    if (column >= p.stride) return;
    const u64 index = u64(blockIdx.x) * p.stride + column;
    const Eight delta = load_eight(p.delta + index), gate = load_eight(p.gate + column);
    Eight x = load_eight(p.sums + index);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] += gate.at[i] * delta.at[i];
    store_eight(p.sums + index, x);
}

// Norms and rotates a row's queries and keys in place. Grid: (row, 8 * ROW_THREADS columns).
KERNEL(norm_and_rotate, ROW_THREADS, HeadNormParams) {
    const u32 column = 8 * (blockIdx.y * ROW_THREADS + threadIdx.x), width = p.heads * ROTATED_HEAD;
    half_t* place = p.qkv + u64(blockIdx.x) * 3 * width + column;
    Eight x = column < 2 * width ? load_eight(place) : Eight{};
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += x.at[i] * x.at[i];
    const float scale = fast_rsqrt(warp_reduce<ROTATED_HEAD / 8>(squares, Sum{}) / ROTATED_HEAD + p.epsilon);
    if (column >= 2 * width) return;
    const Eight weight = load_eight((column < width ? p.query_norm : p.key_norm) + column % ROTATED_HEAD);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] *= scale * weight.at[i];
    if (p.turns) {
        const Eight turn = load_eight(p.turns + u64(blockIdx.x) * ROTATED_HEAD + column % ROTATED_HEAD), y = x;
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            x.at[i] = y.at[i] * turn.at[i] - y.at[i + 1] * turn.at[i + 1];
            x.at[i + 1] = y.at[i + 1] * turn.at[i] + y.at[i] * turn.at[i + 1];
        }
    }
    store_eight(place, x);
}

// A thread adds up eight channels of every few pixels, and the block then adds up its threads.
// Grid: (part). Shared memory: 16 floats for each thread.
KERNEL(channel_moments, MOMENT_THREADS, MomentParams) {
    const u32 together = MOMENT_THREADS / (p.channels / 8);
    const u32 own = threadIdx.x / (p.channels / 8), channel = threadIdx.x % (p.channels / 8) * 8;
    const u32 first = u64(p.pixels) * blockIdx.x / gridDim.x, end = u64(p.pixels) * (blockIdx.x + 1) / gridDim.x;
    float* partial = shared_memory<float>();
    if (own < together) {
        Eight sums = {}, squares = {};
#pragma unroll 4
        for (u32 pixel = first + own; pixel < end; pixel += together) {
            const Eight x = load_eight(p.map + u64(pixel) * p.channels + channel);
#pragma unroll
            for (int i = 0; i < 8; ++i) sums.at[i] += x.at[i], squares.at[i] += x.at[i] * x.at[i];
        }
        store_eight(partial + 2 * own * p.channels + channel, sums);
        store_eight(partial + (2 * own + 1) * p.channels + channel, squares);
    }
    sync_block();
    for (u32 column = threadIdx.x; column < 2 * p.channels; column += MOMENT_THREADS) {
        float total = 0;
        for (u32 other = 0; other < together; ++other) total += partial[2 * other * p.channels + column];
        p.out[2 * blockIdx.x * p.channels + column] = total;
    }
}

// Gathers what each pixel of a convolution reads. Grid: (8 * ROW_THREADS values).
KERNEL(gather_patches, ROW_THREADS, WindowParams) {
    const u32 index = 8 * (blockIdx.x * ROW_THREADS + threadIdx.x);
    if (index >= p.values) return;
    const u32 channel = index % p.channels, place = index / p.channels, width = p.width << p.doubled;
    const u32 tap = p.size == 3 ? place % 9 : 4, pixel = p.first_pixel + (p.size == 3 ? place / 9 : place);
    // Before the first row or column, these wrap around to past the last.
    const u32 x = pixel % width + tap % 3 - 1, y = pixel / width + tap / 3 - 1;
    Eight seen = {};
    if (x < width && y < p.height << p.doubled) {
        seen = load_eight(p.map + u64((y >> p.doubled) * p.width + (x >> p.doubled)) * p.channels + channel);
        const Eight scale = load_eight(p.affine + channel), shift = load_eight(p.affine + p.channels + channel);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            seen.at[i] = seen.at[i] * scale.at[i] + shift.at[i];
            if (p.silu) seen.at[i] = times_sigmoid(seen.at[i], seen.at[i]);
        }
    }
    store_eight(p.out + index, seen);
}

// map = sums * factor + bias, or that is added to it. Grid: (8 * ROW_THREADS values).
KERNEL(place_pixels, ROW_THREADS, PlaceParams) {
    const u32 index = 8 * (blockIdx.x * ROW_THREADS + threadIdx.x);
    if (index >= p.values) return;
    Eight x = load_eight(p.sums + index);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] *= p.factor;
    if (p.accumulate) x = x + load_eight(p.map + index);
    store_eight(p.map + index, p.bias ? x + load_eight(p.bias + index % p.channels) : x);
}
