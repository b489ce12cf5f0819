// Kernels that read 4-bit and 8-bit weights. A shard compiles those of each format that it meets, as a module apart.
//
// A panel of 16 outputs is a run of chunks of 128 inputs. A chunk holds, in this order:
//
//   codes   [plane, pair of slices, lane, slice of the pair, upper or lower output]   words of eight nibbles
//   grids   [lane / 4, group, upper or lower output]                                  a float with a zero point in its
//                                                                                     lowest byte
//
// The planes are the low and the high nibbles. Nibbles i and i + 4 of a word are inputs 2i and 2i + 1, so that one mask
// makes a pair of halves. The tensor cores multiply whole numbers, which are exact, and the sums are scaled after.
#include "thin.cuh"

// Written into the lowest bits of this number, a nibble adds itself to it.
constexpr u32 NIBBLE_BASE = HALF_IS_BF16 ? 0x43004300 : 0x64006400;
constexpr u32 PAIR_OF_ONES = HALF_IS_BF16 ? 0x3f803f80 : 0x3c003c00;
constexpr u32 PAIR_OF_SIXTEENS = HALF_IS_BF16 ? 0x41804180 : 0x4c004c00;

// Inputs 2i and 2i + 1 of `word`, less `zero`.
DEVICE u32 difference(u32 word, int i, u32 zero) {
    return fma_pair(mask_and_set(word >> 4 * i, 0x000f000f, NIBBLE_BASE), PAIR_OF_ONES,
                    zero * 0x10001 + (NIBBLE_BASE | 0x80008000));
}

// A lane holds 32 bytes of codes at a time: a stored chunk of 4 bits, or half of one of 8.
template <int BITS, int GROUP> struct PackedChunk {
    static constexpr int PLANES = BITS / 4, COLUMNS = CHUNK_COLUMNS / PLANES, PAIRS = COLUMNS / 64;
    static constexpr int GROUPS = (COLUMNS + GROUP - 1) / GROUP, SLICES_A_SCALE = COLUMNS / GROUPS / 32;
    struct alignas(GROUPS == 1 ? 8 : 16) Grids {
        u32 at[GROUPS][2];
    };
    struct Stored {
        Vec16 codes[PLANES][2][WARP];
        Grids grids[8][CHUNK_COLUMNS / GROUP / GROUPS];
    };

    Vec16 codes[PLANES][PAIRS];
    Grids grids;

    DEVICE void load(const Weights& weights, u32 first_output, u32 chunk, int lane) {
        const u64 before = u64(first_output / PANEL_OUTPUTS) * (weights.columns / CHUNK_COLUMNS);
        const Stored& stored = reinterpret_cast<const Stored*>(weights.bytes)[before + chunk / PLANES];
        const u32 part = chunk % PLANES;
#pragma unroll
        for (int i = 0; i < 2; ++i)
            codes[i / PAIRS][i % PAIRS] = load16_once(&stored.codes[i / PAIRS][part + i % PAIRS][lane]);
        grids = stored.grids[lane / 4][part * COLUMNS / GROUP / GROUPS];
    }

    // Codes less their zero point. bfloat16 holds any such difference, but not a whole byte added to a base.
    DEVICE Vec16 slice(int index, int half) const {
        const u32 zero = grids.at[index / SLICES_A_SCALE][half] & 0xff;
        const auto word = [&](int plane) { return codes[plane][index / 2].words[index % 2 * 2 + half]; };
        Vec16 pairs;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            pairs.words[i] = BITS == 4 ? difference(word(0), i, zero)
                                       : fma_pair(difference(word(PLANES - 1), i, zero / 16), PAIR_OF_SIXTEENS,
                                                  difference(word(0), i, zero % 16));
        }
        return pairs;
    }

    DEVICE float scale(int index, int half) const {
        return float_from_bits(grids.at[index / SLICES_A_SCALE][half] & ~0xffu);
    }

    DEVICE Eight weights(int index, int half) const {
        Eight x = widen_eight(slice(index, half));
#pragma unroll
        for (int i = 0; i < 8; ++i) x.at[i] *= scale(index, half);
        return x;
    }
};

// Writes some panels out as 16-bit rows, for cuBLAS. Grid: (panel, any).
template <class Chunk> DEVICE void unpack(const UnpackParams& p) {
    constexpr int WARPS = ROW_THREADS / WARP, SLICES = Chunk::COLUMNS / 32;
    for (u32 index = blockIdx.y * WARPS + warp_index(); index < p.weights.columns / Chunk::COLUMNS;
         index += gridDim.y * WARPS) {
        Chunk chunk;
        chunk.load(p.weights, p.first_output + blockIdx.x * PANEL_OUTPUTS, index, lane_index());
#pragma unroll
        for (int i = 0; i < 2 * SLICES; ++i) {
            const u64 output = blockIdx.x * PANEL_OUTPUTS + i / SLICES * 8 + lane_index() / 4;
            const u32 column = index * Chunk::COLUMNS + i % SLICES * 32 + lane_index() % 4 * 8;
            if (column < p.stride)
                store_eight(p.out + output * p.stride + column, chunk.weights(i % SLICES, i / SLICES));
        }
    }
}

// As `embed`, with four threads for each chunk. Grid: (row).
template <class Chunk> DEVICE void embed_packed(const EmbedParams& p) {
    constexpr int SLICES = Chunk::COLUMNS / 32;
    const u32 entry = find_entry(p), quarter = threadIdx.x % 4;
    for (u32 index = threadIdx.x / 4; index < p.table.columns / Chunk::COLUMNS; index += ROW_THREADS / 4) {
        Chunk chunk = {};
        if (entry < p.token_count) chunk.load(p.table, entry, index, entry % 8 * 4 + quarter);
#pragma unroll
        for (int i = 0; i < 2 * SLICES; ++i) {
            const u32 column = index * Chunk::COLUMNS + i % SLICES * 32 + quarter * 8;
            if (i / SLICES != entry / 8 % 2 || column >= p.stride) continue;
            store_eight(p.out + u64(blockIdx.x) * p.stride + column, chunk.weights(i % SLICES, i / SLICES));
        }
    }
}

#define FORMAT(bits, group)                                                                            \
    using Int##bits##By##group = PackedChunk<bits, group>;                                             \
    THIN_KERNEL(int##bits##_##group, Int##bits##By##group, 8, 2)                                       \
    THIN_KERNEL(int##bits##_##group, Int##bits##By##group, 16, bits == 8 || group == 128 ? 2 : 1)      \
    THIN_KERNEL(int##bits##_##group, Int##bits##By##group, 32, 1)                                      \
    KERNEL(unpack_int##bits##_##group, ROW_THREADS, UnpackParams) { unpack<Int##bits##By##group>(p); } \
    KERNEL(embed_int##bits##_##group, ROW_THREADS, EmbedParams) { embed_packed<Int##bits##By##group>(p); }

#ifdef ONLY_BITS
#define EXPANDED_FORMAT(bits, group) FORMAT(bits, group)
EXPANDED_FORMAT(ONLY_BITS, ONLY_GROUP)
#else
FORMAT(4, 32)
FORMAT(4, 64)
FORMAT(4, 128)
FORMAT(8, 32)
FORMAT(8, 64)
FORMAT(8, 128)
#endif
