// Reductions over a warp and over a block. Their order is fixed, so a launch always gives the same bits.
#pragma once
#include "primitives.cuh"

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Max {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
    DEVICE u64 operator()(u64 a, u64 b) const { return a > b ? a : b; }
};

// Combines the values of each run of LANES lanes, and gives all of them the result.
template <int LANES = WARP, class T, class Combine> DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) value = combine(value, shuffle_xor(value, distance));
    return value;
}

// Gives every thread the result. `scratch` holds a value for each warp, and is free again on return.
template <int THREADS, class T, class Combine> DEVICE T block_reduce(T value, Combine combine, T* scratch) {
    constexpr int WARPS = THREADS / WARP;
    value = warp_reduce(value, combine);
    if (lane_index() == 0) scratch[warp_index()] = value;
    sync_block();
    value = scratch[lane_index() % WARPS];
    sync_block();
    return warp_reduce<WARPS>(value, combine);
}
