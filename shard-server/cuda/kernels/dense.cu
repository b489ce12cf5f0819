// Products with 16-bit weights: thin ones whole, and what follows those that cuBLAS makes.
#include "thin.cuh"

// Weights lie row after row, as cuBLAS reads them.
struct DenseChunk {
    static constexpr int COLUMNS = 64, SLICES_A_SCALE = 0;
    Vec16 values[COLUMNS / 32][2];

    static DEVICE Stretch panel(const Weights& weights, u32 first_output) {
        const u32 outputs = min(weights.outputs - min(first_output, weights.outputs), PANEL_OUTPUTS);
        return {weights.bytes + 2 * u64(first_output) * weights.columns, 2 * outputs * weights.columns};
    }

    DEVICE void load(const Weights& weights, u32 first_output, u32 chunk, int lane) {
#pragma unroll
        for (int i = 0; i < COLUMNS / 16; ++i) {
            const u32 output = first_output + lane / 4 + i / (COLUMNS / 32) * 8;
            const u32 column = chunk * COLUMNS + i % (COLUMNS / 32) * 32 + lane % 4 * 8;
            const bool present = output < weights.outputs && column < weights.columns;
            values[i % (COLUMNS / 32)][i / (COLUMNS / 32)] =
                present ? load16_once(weights.bytes + 2 * (u64(output) * weights.columns + column)) : Vec16{};
        }
    }

    DEVICE Vec16 slice(int index, int half) const { return values[index][half]; }
};

THIN_KERNEL(dense, DenseChunk, 8, 2)
THIN_KERNEL(dense, DenseChunk, 16, 2)
THIN_KERNEL(dense, DenseChunk, 32, 1)

DEVICE Eight add_bias(const Eight& x, const float* bias, u32 column) { return bias ? x + load_eight(bias + column) : x; }

// out = activation(out + bias). Grid: (row, 8 * ROW_THREADS columns).
KERNEL(bias_and_activate, ROW_THREADS, ActivateParams) {
    const u32 column = 8 * (blockIdx.y * ROW_THREADS + threadIdx.x);
    if (column >= p.outputs) return;
    const u64 index = u64(blockIdx.x) * p.out.stride + column;
    Eight x = add_bias(p.out.floats ? load_eight(p.out.floats + index) : load_eight(p.out.halves + index), p.bias, column);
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
