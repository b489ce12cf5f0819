// LoRA: a row's input is shrunk by its adapter's A, and that is expanded by its B as the product is completed.
#pragma once
#include "block.cuh"
#include "eight.cuh"

// Eight float16 values. Each one's bits, moved to their places in a float, give its value divided by 2^112.
DEVICE Eight load_eight_f16(const half_t* from) {
    const Vec16 packed = load16(from);
    Eight x;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const u32 bits = packed.words[i / 2] >> (16 * (i % 2));
        x.at[i] = float_from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
    }
    return x;
}

DEVICE float* shrunk_of(const Slots& slots, u32 module) {
    return slots.shrunk + (u64(blockIdx.x) * MAX_MODULES + module) * slots.max_rank;
}

// Grid: (row, module and RANK_STEP rows of its A).
KERNEL(shrink_rows, SHRINK_THREADS, ShrinkParams) {
    const Slots& slots = p.slots;
    const u32 slot = slots.of_rows[blockIdx.x];
    const u32 module = blockIdx.y * RANK_STEP / slots.max_rank, first = blockIdx.y * RANK_STEP % slots.max_rank;
    if (slot == NONE || first >= slots.shapes[slot].ranks[module]) return;
    const half_t* a = slots.values + u64(slot) * slots.slot_values +
                      u64(module * slots.shapes[slot].rank + first) * slots.input_stride;
    float sums[RANK_STEP] = {};
    for (u32 column = 8 * threadIdx.x; column < p.stride; column += 8 * SHRINK_THREADS) {
        const Eight x = load_eight(p.input + u64(blockIdx.x) * p.stride + column);
#pragma unroll
        for (u32 rank = 0; rank < RANK_STEP; ++rank) {
            const Eight weights = load_eight_f16(a + rank * slots.input_stride + column);
#pragma unroll
            for (int i = 0; i < 8; ++i) sums[rank] = fmaf(x.at[i], weights.at[i], sums[rank]);
        }
    }
    constexpr u32 WARPS = SHRINK_THREADS / WARP;
    float* of_warps = shared_memory<float>();
#pragma unroll
    for (u32 rank = 0; rank < RANK_STEP; ++rank) {
        const float sum = warp_reduce(sums[rank], Sum{});
        if (lane_index() == 0) of_warps[rank * WARPS + warp_index()] = sum;
    }
    sync_block();
    if (threadIdx.x >= RANK_STEP) return;
    float sum = 0;
#pragma unroll
    for (u32 warp = 0; warp < WARPS; ++warp) sum += of_warps[threadIdx.x * WARPS + warp];
    shrunk_of(slots, module)[first + threadIdx.x] = sum * slots.shapes[slot].factors[module];
}

// Adds what the adapter of the block's row gives to its sums from `column` on.
DEVICE Eight expand(Eight x, const Slots& slots, u32 column) {
    const u32 slot = slots.of_rows ? slots.of_rows[blockIdx.x] : NONE;
    if (slot == NONE) return x;
    const SlotShape& shape = slots.shapes[slot];
    for (u32 strip = slots.first_strips[column / STRIP]; strip < slots.first_strips[column / STRIP + 1]; ++strip) {
        const u32 module = slots.strip_modules[strip];
        const float* shrunk = shrunk_of(slots, module);
        const half_t* b = slots.values + u64(slot) * slots.slot_values +
                          u64(shape.rank) * (slots.modules * slots.input_stride + strip * STRIP) + column % STRIP;
        Eight added = {};
        for (u32 first = 0; first < shape.ranks[module]; first += RANK_STEP) {
#pragma unroll
            for (u32 step = 0; step < RANK_STEP; ++step) {
                const Eight weights = load_eight_f16(b + (first + step) * STRIP);
#pragma unroll
                for (int i = 0; i < 8; ++i) added.at[i] = fmaf(shrunk[first + step], weights.at[i], added.at[i]);
            }
        }
        x = x + added;
    }
    return x;
}
