// What follows a matrix product that cuBLAS has made.
#include "eight.cuh"

DEVICE Eight add_bias(const Eight& x, const float* bias, u32 column) {
    return bias ? x + load_eight(bias + column) : x;
}

// out = activation(out + bias). Grid: (row, 8 * ROW_THREADS columns).
KERNEL(bias_and_activate, ROW_THREADS, ActivateParams) {
    const u32 column = 8 * (blockIdx.y * ROW_THREADS + threadIdx.x);
    if (column >= p.outputs) return;
    const u64 index = u64(blockIdx.x) * p.out.stride + column;
    Eight x =
        add_bias(p.out.floats ? load_eight(p.out.floats + index) : load_eight(p.out.halves + index), p.bias, column);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] = activate(x.at[i], p.activation);
    store_eight(p.out, index, x);
}

// out = silu(gate) * up. Grid: (row, 8 * ROW_THREADS columns).
KERNEL(silu_multiply, ROW_THREADS, GateParams) {
    const u32 column = 8 * (blockIdx.y * ROW_THREADS + threadIdx.x);
    if (column >= p.stride) return;
    const half_t* both = p.gate_up + 2 * u64(blockIdx.x) * p.first_up;
    Eight x = add_bias(load_eight(both + column), p.bias, column);
    const Eight up = add_bias(load_eight(both + p.first_up + column), p.bias, p.first_up + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] = gate(x.at[i], up.at[i]);
    store_eight(p.out + u64(blockIdx.x) * p.stride + column, x);
}
