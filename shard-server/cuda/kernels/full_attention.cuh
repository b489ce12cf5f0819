// Attention of every row over every row, on tensor cores, with an online softmax.
//
// Keys and values are read where the product left them. A warp has TILES tiles of 16 queries, which share each key that
// it loads from shared memory. A head too wide for the registers is divided among blocks, COLUMNS of its values to each.
#pragma once
#include "block.cuh"
#include "params.cuh"

// In shared memory a HEAD is padded with zeros to D, which the tensor cores take 16 at a time.
template <int HEAD, int COLUMNS, int WARPS, int TILES, int KEYS> struct FullAttention {
    static constexpr int D = (HEAD + 15) / 16 * 16;
    static constexpr int QUERIES = WARPS * TILES * WARP_QUERIES, THREADS = WARPS * WARP;
    static constexpr float LOG2_E = 1.44269504f;
    using KeyRow = half_t[D + ROW_PADDING];
    using ValueRow = half_t[COLUMNS + ROW_PADDING];

    const FullAttentionParams& p;
    float scores[TILES][KEYS / 8][4];
    float sums[TILES][COLUMNS / 8][4];
    // Of a lane's two queries in each tile. The totals cover only its own keys until the end.
    Mass mass[TILES][2];

    DEVICE static KeyRow* queries() { return shared_memory<KeyRow>(); }
    DEVICE static KeyRow* keys() { return queries() + QUERIES; }
    DEVICE static ValueRow* values() { return reinterpret_cast<ValueRow*>(keys() + KEYS); }
    DEVICE static u32 head() { return blockIdx.y / (D / COLUMNS); }
    DEVICE static u32 first_column() { return blockIdx.y % (D / COLUMNS) * COLUMNS; }
    DEVICE static u32 own_query(int tile, int r) {
        return blockIdx.x * QUERIES + (warp_index() * TILES + tile) * WARP_QUERIES + 8 * r + lane_index() / 4;
    }

    // Starts copying ROWS rows of the queries, keys or values, by `part`. Rows past the end repeat the last.
    template <int ROWS, int WIDTH> DEVICE void fetch(half_t (*to)[WIDTH + ROW_PADDING], u32 part, u32 first) const {
        constexpr int RUNS = WIDTH / 8, AT_ONCE = HEAD == D ? THREADS / RUNS : 8;
        static_assert(ROWS % AT_ONCE == 0 && AT_ONCE * RUNS <= THREADS && (HEAD < D || THREADS % RUNS == 0), "");
        const u32 own = threadIdx.x / RUNS, column = threadIdx.x % RUNS * 8, stride = 3 * p.heads * HEAD;
        const bool present = HEAD == D || column < HEAD;
        const half_t* from = p.qkv + (part * p.heads + head()) * HEAD + (part == 2 ? first_column() : 0) + present * column;
        if (HEAD == D || own < AT_ONCE) {
#pragma unroll(instruction::has_sm80() ? 16 : 4)
            for (u32 i = 0; i < ROWS; i += AT_ONCE) {
                copy_async(&to[own + i][column], from + u64(min(first + own + i, p.rows - 1)) * stride, present);
            }
        }
        copy_commit();
    }

    DEVICE void score() {
        const int row = lane_index() / 16 * 8 + lane_index() % 8, column = lane_index() / 8 % 2 * 8;
        const KeyRow* own = queries() + warp_index() * TILES * WARP_QUERIES + lane_index() % 16;
#pragma unroll
        for (int i = 0; i < TILES * KEYS / 2; ++i) scores[i / (KEYS / 2)][i / 4 % (KEYS / 8)][i % 4] = 0;
        // Unrolled further, it spills.
#pragma unroll 2
        for (int d = 0; d < D; d += 16) {
            u32 left[TILES][4];
#pragma unroll
            for (int t = 0; t < TILES; ++t) load_matrices(left[t], &own[t * WARP_QUERIES][d + lane_index() / 16 * 8]);
#pragma unroll
            for (int k = 0; k < KEYS / 16; ++k) {
                u32 right[4];
                load_matrices(right, &keys()[16 * k + row][d + column]);
#pragma unroll
                for (int t = 0; t < TILES; ++t) {
                    mma(scores[t][2 * k], left[t], right[0], right[1]);
                    mma(scores[t][2 * k + 1], left[t], right[2], right[3]);
                }
            }
        }
    }

    // Hides the keys past the end, and adds the bias, divided by the scale that the softmax is about to apply.
    template <bool BIASED> DEVICE void adjust(u32 first) {
#pragma unroll
        for (int i = 0; i < TILES * KEYS / 2; ++i) {
            const int tile = i / (KEYS / 2), k = i / 4 % (KEYS / 8);
            const u32 key = first + 8 * k + lane_index() % 4 * 2 + i % 2;
            float& score = scores[tile][k][i % 4];
            if (key >= p.rows) {
                score = -infinity();
            } else if constexpr (BIASED) {
                const u32 query = min(own_query(tile, i % 4 / 2), p.rows - 1);
                score += __fdividef(p.bias[head() * (2 * p.reach + 1) + p.reach + key - query], p.scale);
            }
        }
    }

    // Turns the scores into weights, and rescales what came before to the new largest score.
    DEVICE void weigh() {
        const float scale = p.scale * LOG2_E;
#pragma unroll
        for (int query = 0; query < 2 * TILES; ++query) {
            const int t = query / 2, r = query % 2;
            float largest = -infinity();
#pragma unroll
            for (int i = 0; i < KEYS / 4; ++i) largest = fmaxf(largest, scores[t][i / 2][2 * r + i % 2]);
            largest = fmaxf(mass[t][r].largest, warp_reduce<4>(largest, Max{}) * scale);
            const float shrink = fast_exp2(mass[t][r].largest - largest);
            mass[t][r] = {largest, mass[t][r].total * shrink};
#pragma unroll
            for (int i = 0; i < COLUMNS / 4; ++i) sums[t][i / 2][2 * r + i % 2] *= shrink;
#pragma unroll
            for (int i = 0; i < KEYS / 4; ++i) {
                float& score = scores[t][i / 2][2 * r + i % 2];
                score = fast_exp2(fmaf(score, scale, -largest));
                mass[t][r].total += score;
            }
        }
    }

    DEVICE void accumulate() {
#pragma unroll
        for (int k = 0; k < KEYS / 16; ++k) {
            u32 weights[TILES][4];
#pragma unroll
            for (int i = 0; i < 4 * TILES; ++i) {
                const float(&pairs)[4] = scores[i / 4][2 * k + i % 4 / 2];
                weights[i / 4][i % 4] = pack_pair(pairs[i % 2 * 2], pairs[i % 2 * 2 + 1]);
            }
#pragma unroll
            for (int run = 0; run < COLUMNS / 16; ++run) {
                u32 right[4];
                load_matrices_transposed(right, &values()[16 * k + lane_index() % 16][16 * run + lane_index() / 16 * 8]);
#pragma unroll
                for (int t = 0; t < TILES; ++t) {
                    mma(sums[t][2 * run], weights[t], right[0], right[1]);
                    mma(sums[t][2 * run + 1], weights[t], right[2], right[3]);
                }
            }
        }
    }

    DEVICE void write() const {
#pragma unroll
        for (int query = 0; query < 2 * TILES; ++query) {
            const int t = query / 2, r = query % 2;
            const float factor = __fdividef(1, warp_reduce<4>(mass[t][r].total, Sum{}));
            if (own_query(t, r) >= p.rows) continue;
            half_t* out = p.out + (u64(own_query(t, r)) * p.heads + head()) * HEAD + first_column() + lane_index() % 4 * 2;
#pragma unroll
            for (int i = 0; i < (COLUMNS + HEAD - D) / 8; ++i) {
                *reinterpret_cast<u32*>(out + 8 * i) = pack_pair(sums[t][i][2 * r] * factor, sums[t][i][2 * r + 1] * factor);
            }
        }
    }

    // Values load while keys are used, and the next keys while values are.
    // Grid: (QUERIES rows, head * D / COLUMNS), so that blocks that read the same keys run together.
    template <bool BIASED> DEVICE void run() {
#pragma unroll
        for (int query = 0; query < 2 * TILES; ++query) mass[query / 2][query % 2] = {-1e20f, 0};
        fetch<QUERIES, D>(queries(), 0, blockIdx.x * QUERIES);
        fetch<KEYS, D>(keys(), 1, 0);
#pragma unroll 1
        for (u32 first = 0; first < p.rows; first += KEYS) {
            copy_wait<0>();
            sync_block();
            fetch<KEYS, COLUMNS>(values(), 2, first);
            score();
            copy_wait<0>();
            sync_block();
            if (first + KEYS < p.rows) fetch<KEYS, D>(keys(), 1, first + KEYS);
            if (BIASED || first + KEYS > p.rows) adjust<BIASED>(first);
            weigh();
            accumulate();
        }
        write();
    }
};

// images.rs has the same shapes.
#define FULL_ATTENTION_KERNEL(kind, D, columns, warps, tiles, keys, biased)                 \
    KERNEL_RESIDENT(kind##_full_attention_##D, WARP * warps, 1, FullAttentionParams) {    \
        FullAttention<D, columns, warps, tiles, keys>{p}.run<biased>();                   \
    }

FULL_ATTENTION_KERNEL(biased, 64, 64, 4, 1, 64, true)
FULL_ATTENTION_KERNEL(lean, 64, 64, 4, 1, 64, false)
FULL_ATTENTION_KERNEL(lean, 72, 80, 4, 1, 64, false)
FULL_ATTENTION_KERNEL(lean, 128, 128, 4, 1, 64, false)
FULL_ATTENTION_KERNEL(lean, 512, 128, 2, 1, 16, false)
// These need more shared memory than a GPU has before sm_80.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
// Here it would spill with as many keys as it is given room for.
FULL_ATTENTION_KERNEL(wide, 128, 128, 4, 2, 32, false)
#else
FULL_ATTENTION_KERNEL(wide, 128, 128, 4, 2, 64, false)
#endif
FULL_ATTENTION_KERNEL(wide, 512, 256, 4, 1, 16, false)
#endif
