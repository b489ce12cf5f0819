// What follows a matrix product that has written bare sums.
#include "adapters.cuh"

// Applies the scales that a product in FP8 has left out, the row's adapter and the bias. Adapters pad a gate in their
// own way, so they know the column as `adapter_column`.
DEVICE Eight complete(Eight x, const Completion& with, u32 column, u32 adapter_column) {
    if (with.output_scales) {
        const Eight scales = load_eight(with.output_scales + column);
#pragma unroll
        for (int i = 0; i < 8; ++i) x.at[i] *= scales.at[i] * with.row_scales[blockIdx.x];
    }
    x = expand(x, with.adapters, adapter_column);
    return with.bias ? x + load_eight(with.bias + column) : x;
}

// out = activation(out + bias). Grid: (row, 8 * ROW_THREADS columns).
KERNEL(bias_and_activate, ROW_THREADS, ActivateParams) {
    const u32 column = 8 * (blockIdx.y * ROW_THREADS + threadIdx.x);
    if (column >= p.outputs) return;
    const u64 index = u64(blockIdx.x) * p.out.stride + column;
    Eight x = p.out.floats ? load_eight(p.out.floats + index) : load_eight(p.out.halves + index);
    x = complete(x, p.with, column, column);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] = activate(x.at[i], p.activation);
    store_eight(p.out, index, x);
}

// out = gate(gate, up). Grid: (row, 8 * ROW_THREADS columns).
KERNEL(gate_multiply, ROW_THREADS, GateParams) {
    const u32 column = 8 * (blockIdx.y * ROW_THREADS + threadIdx.x);
    if (column >= p.stride) return;
    const half_t* both = p.gate_up + 2 * u64(blockIdx.x) * p.first_up;
    Eight x = complete(load_eight(both + column), p.with, column, column);
    const u32 of_up = p.first_up + column;
    const Eight up = complete(load_eight(both + of_up), p.with, of_up, p.with.adapters.first_up + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] = gate(x.at[i], up.at[i], p.gating);
    store_eight(p.out + u64(blockIdx.x) * p.stride + column, x);
}
