// Kernels that only move words: into the tables of a step, between rows, and onto the ends of sequences.
#include "params.cuh"

// Spreads one upload over the tables that it changes. Grid: (patch).
KERNEL(apply_patches, ROW_THREADS, PatchParams) {
    const Patch patch = p.patches[blockIdx.x];
    u32* target = reinterpret_cast<u32*>(patch.address);
    for (u32 i = threadIdx.x; i < patch.count; i += ROW_THREADS) target[i] = p.words[patch.first + i];
}

// out[i] = input[rows[i]], whatever the type. Grid: (output row).
KERNEL(gather_rows, ROW_THREADS, GatherParams) {
    const u8* from = p.input + u64(p.rows[blockIdx.x]) * p.row_bytes;
    u8* to = p.out + u64(blockIdx.x) * p.row_bytes;
    for (u32 byte = 16 * threadIdx.x; byte < p.row_bytes; byte += 16 * ROW_THREADS) {
        store16(to + byte, load16(from + byte));
    }
}

// Makes the chosen tokens the next step's input. A scored prompt token is written over itself.
KERNEL(append_tokens, ROW_THREADS, AppendParams) {
    const u32 index = blockIdx.x * ROW_THREADS + threadIdx.x;
    if (index >= p.count) return;
    const Pick pick = p.picks[index];
    p.tokens[u64(pick.slot) * p.sequence_tokens + pick.position] = p.chosen[index];
}

// Puts each row's inputs in the order of an act-order weight's columns. Grid: (row, ROW_THREADS columns).
KERNEL(reorder_columns, ROW_THREADS, ReorderParams) {
    const u32 column = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (column >= p.out_stride) return;
    const u32 source = p.order[column];
    p.out[u64(blockIdx.x) * p.out_stride + column] =
        source == NONE ? half_t{} : p.input[u64(blockIdx.x) * p.input_stride + source];
}
