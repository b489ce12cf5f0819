// Attention over paged keys and values, on tensor cores, with an online softmax. A shard compiles the kernels of each
// head size that it meets, as a module apart.
//
// A query is a (token, head) pair, and the heads that share a KV head share a tile, so keys are read once for a whole
// group. A block's warps divide the queries, 16 to a warp, or the columns of the result, or both. Warps that share
// queries each score a page of keys, and pass the scores to the others.
//
// Invariant: a query's bits do not depend on the kernel or the tile that it is in.
//
// - Keys are taken in steps, and steps in segments, both at fixed positions. A key that is hidden changes nothing.
// - Each segment has a softmax of its own, and segments are folded from left to right. A block may do that itself, or
//   leave a partial result for each to `merge_splits`.
// - Every product and sum is spelt out, or the compiler might fuse them differently in two kernels.
#include "block.cuh"
#include "fp8.cuh"

// Below any score, yet finite, so that a query that has seen no key needs no special case.
constexpr float NO_SCORE = -1e30f;

// The padding puts the eight rows of a matrix in different banks.
template <int D> using HeadRow = half_t[D + ROW_PADDING];

// How a block works on heads of size D. With two STAGES, the next step's keys and values load during all of this one.
template <int D_, int QUERY_WARPS_, int COLUMN_WARPS_, int STAGES_, bool LEAN = false, bool BIASED_ = false> struct Shape {
    static constexpr bool BIASED = BIASED_;
    static constexpr int D = D_, QUERY_WARPS = QUERY_WARPS_, COLUMN_WARPS = COLUMN_WARPS_, STAGES = STAGES_;
    static constexpr int WARPS = QUERY_WARPS * COLUMN_WARPS;
    // Where registers are short, queries stay in shared memory.
    static constexpr bool SHARED_QUERIES = LEAN || D > NARROW_HEAD || STAGES > 1;
    static constexpr int RUNS_AT_ONCE = LEAN ? 2 : 16;
    // Wide heads take fewer keys in a step, to fit shared memory.
    static constexpr int KEYS = D > NARROW_HEAD ? TILE_KEYS * NARROW_HEAD / D : TILE_KEYS;
    // A warp's share of a step's keys to fetch, of those to score, and of the runs of 16 columns.
    static constexpr int FETCHED = KEYS / WARPS, SCORED = COLUMN_WARPS == 1 ? KEYS : PAGE_TOKENS;
    static constexpr int RUNS = (D / 16 + COLUMN_WARPS - 1) / COLUMN_WARPS;
    static_assert(SCORED * COLUMN_WARPS >= KEYS && PAGE_TOKENS % FETCHED == 0 && (STAGES == 1 || COLUMN_WARPS == 1), "");

    // Shared memory has the keys and values of each stage, then any queries, then any scores on their way.
    DEVICE static HeadRow<D>* keys(int stage) { return shared_memory<HeadRow<D>>() + 2 * KEYS * stage; }
    DEVICE static HeadRow<D>* values(int stage) { return keys(stage) + KEYS; }
    DEVICE static HeadRow<D>* queries() { return keys(STAGES) + query_warp() * WARP_QUERIES; }
    DEVICE static Float4* scores() {
        Float4* all = reinterpret_cast<Float4*>(keys(STAGES) + (SHARED_QUERIES ? QUERY_WARPS * WARP_QUERIES : 0));
        return all + query_warp() * KEYS / 8 * WARP + lane_index();
    }

    DEVICE static int query_warp() { return warp_index() / COLUMN_WARPS; }
    DEVICE static int column_warp() { return warp_index() % COLUMN_WARPS; }
    DEVICE static int first_column(int run) { return 16 * (run * COLUMN_WARPS + column_warp()); }
    DEVICE static bool has_run(int run) { return D / 16 % COLUMN_WARPS == 0 || first_column(run) < D; }
};

// One of a lane's two queries: rows g and g + 8 of its warp's matrices.
struct Query {
    bool present;
    u32 token;
    u32 head;
};

DEVICE Query find_query(const Tile& tile, const HeadGroup& group, u32 index) {
    const u32 token = index / group.heads;
    return {token < tile.tokens, token, group.first_head + index % group.heads};
}

DEVICE u32 first_key_seen(const AttentionParams& p, u32 position) { return position - min(position, p.keys_behind); }

// What multiplies two partial results so that they can be added.
struct Blend {
    float ours, theirs;

    DEVICE float operator()(float our_sum, float their_sum) const {
        return fmaf(their_sum, theirs, __fmul_rn(our_sum, ours));
    }
};

// Folds the next segment's mass into that of the segments before it. An empty side leaves the other exactly as it is.
DEVICE Blend absorb(Mass& mass, Mass next) {
    const float largest = fmaxf(mass.largest, next.largest);
    const Blend blend = {fast_exp2(mass.largest - largest), fast_exp2(next.largest - largest)};
    mass = {largest, blend(mass.total, next.total)};
    return blend;
}

// A sink takes its share of the weight, and has no value. It joins a query's mass once, when all its keys have.
DEVICE Mass with_sink(Mass mass, const float* sinks, u32 head) {
    return {mass.largest, sinks ? mass.total + fast_exp2(sinks[head] - mass.largest) : mass.total};
}

DEVICE float result(float sum, Mass mass, float value_scale) {
    return __fmul_rn(sum, __fdividef(value_scale, mass.total));
}

// A warp's part in bringing keys and values to shared memory.
template <class S> struct Fetcher {
    const AttentionParams& p;
    const Tile& tile;
    const u8* pool;
    u32 kv_head;
    // Of the keys that it fetches next. The values follow them.
    const u8* page;

    DEVICE u32 row_bytes() const { return p.fp8 ? S::D : 2 * S::D; }
    DEVICE static u32 first_row() { return warp_index() * S::FETCHED; }

    DEVICE void find_page(u32 first) {
        const u32 index = min(first + first_row(), tile.key_end - 1) / PAGE_TOKENS;
        const u64 number = p.page_tables[u64(tile.slot) * p.sequence_pages + index];
        page = pool + (number * p.kv_heads + kv_head) * (2 * PAGE_TOKENS * row_bytes());
    }

    // Visits a lane's runs of COLUMNS columns, each of which is 16 bytes in the pool.
    template <int COLUMNS, class Visit> DEVICE static void for_each_run(Visit visit) {
        constexpr int RUNS_A_ROW = S::D / COLUMNS;
        static_assert(S::FETCHED * RUNS_A_ROW % WARP == 0, "");
#pragma unroll(S::RUNS_AT_ONCE)
        for (int i = 0; i < S::FETCHED * RUNS_A_ROW / WARP; ++i) {
            const int run = i * WARP + lane_index();
            visit(first_row() + run / RUNS_A_ROW, run % RUNS_A_ROW * COLUMNS);
        }
    }

    // Starts copying the step from position `first` on. Rows past the end repeat the last real one: they are masked
    // later, but a weight of zero would not cancel a NaN that an earlier owner left in the page.
    DEVICE void fetch(HeadRow<S::D>* to, bool values, u32 first) const {
        if (first >= tile.key_end) return;
        const u8* from = page + values * PAGE_TOKENS * row_bytes();
        const auto token = [&](u32 row) { return min(first + row, tile.key_end - 1) % PAGE_TOKENS; };
        if (p.fp8) {
            for_each_run<16>([&](u32 row, u32 column) { copy_async(&to[row][column], from + token(row) * S::D + column); });
        } else {
            for_each_run<8>([&](u32 row, u32 column) {
                copy_async(&to[row][column], from + 2 * (token(row) * S::D + column));
            });
        }
    }

    // Widens FP8 codes that have landed. Each lane's lie where their own halves belong, so it waits for no other.
    DEVICE void widen(HeadRow<S::D>* rows) const {
        if (!p.fp8) return;
        for_each_run<16>([&](u32 row, u32 column) {
            const Vec16 codes = load16(&rows[row][column]);
            store16(&rows[row][column], widen_fp8(codes.words[0], codes.words[1]));
            store16(&rows[row][column + 8], widen_fp8(codes.words[2], codes.words[3]));
        });
    }
};

// A warp's 16 queries and their running softmax, in registers.
template <class S> struct WarpAttention {
    static constexpr int D = S::D, KEYS = S::KEYS, SUMS = 2 * S::RUNS;
    const AttentionParams& p;
    const Tile& tile;
    const HeadGroup& group;
    u32 q[S::SHARED_QUERIES ? 1 : D / 16][4];
    float scores[KEYS / 8][4];
    // Of this segment. The totals cover only this lane's columns until its end.
    float sums[SUMS][4];
    Mass mass[2];
    // Of the segments before it.
    float folded_sums[SUMS][4];
    Mass folded_mass[2];
    u32 position[2];
    u32 partial;

    DEVICE Query query(int index) const { return find_query(tile, group, S::query_warp() * WARP_QUERIES + index); }
    DEVICE Query own_query(int r) const { return query(lane_index() / 4 + 8 * r); }
    DEVICE const half_t* head_of(const Query& query) const {
        return p.qkv + (u64(tile.row + query.token) * (p.heads + 2 * p.kv_heads) + query.head) * D;
    }

    DEVICE static void clear(float (&sums)[SUMS][4], Mass (&mass)[2]) {
        mass[0] = mass[1] = {NO_SCORE, 0};
#pragma unroll
        for (int i = 0; i < 4 * SUMS; ++i) sums[i / 4][i % 4] = 0;
    }

    DEVICE void start() {
        clear(sums, mass);
        clear(folded_sums, folded_mass);
        partial = tile.partial;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const Query own = own_query(r);
            position[r] = tile.position + own.token;
            if constexpr (!S::SHARED_QUERIES) {
                const u32* pairs = reinterpret_cast<const u32*>(head_of(own)) + lane_index() % 4;
#pragma unroll
                for (int i = 0; i < D / 8; ++i) q[i / 2][i % 2 * 2 + r] = own.present ? pairs[4 * i] : 0;
            }
        }
        if constexpr (S::SHARED_QUERIES) {
            for (int run = threadIdx.x % (S::COLUMN_WARPS * WARP); run < WARP_QUERIES * D / 8; run += S::COLUMN_WARPS * WARP) {
                const int row = run / (D / 8), column = run % (D / 8) * 8;
                const Query copied = query(row);
                copy_async(&S::queries()[row][column], (copied.present ? head_of(copied) : p.qkv) + column, copied.present);
            }
        }
    }

    // Q K^T, for this warp's share of the keys. Where warps share queries, it goes to shared memory.
    DEVICE void score(const HeadRow<D>* keys) {
        const int first = S::column_warp() * S::SCORED;
        if (first >= KEYS) return;
        const int row = first + lane_index() / 16 * 8 + lane_index() % 8, column = lane_index() / 8 % 2 * 8;
#pragma unroll
        for (int i = 0; i < S::SCORED / 2; ++i) scores[i / 4][i % 4] = 0;
#pragma unroll
        for (int d = 0; d < D / 16; ++d) {
            u32(&left)[4] = q[S::SHARED_QUERIES ? 0 : d];
            if constexpr (S::SHARED_QUERIES) load_matrices(left, &S::queries()[lane_index() % 16][16 * d + lane_index() / 16 * 8]);
#pragma unroll
            for (int k = 0; k < S::SCORED / 16; ++k) {
                u32 b[4];
                load_matrices(b, &keys[16 * k + row][16 * d + column]);
                mma(scores[2 * k], left, b[0], b[1]);
                mma(scores[2 * k + 1], left, b[2], b[3]);
            }
        }
        if constexpr (S::COLUMN_WARPS > 1) {
#pragma unroll
            for (int k = 0; k < 2; ++k) {
                S::scores()[(first / 8 + k) * WARP] = {{scores[k][0], scores[k][1], scores[k][2], scores[k][3]}};
            }
        }
    }

    DEVICE void gather_scores() {
        if constexpr (S::COLUMN_WARPS > 1) {
#pragma unroll
            for (int k = 0; k < KEYS / 8; ++k) {
                const Float4 passed = S::scores()[k * WARP];
#pragma unroll
                for (int i = 0; i < 4; ++i) scores[k][i] = passed.values[i];
            }
        }
    }

    DEVICE void add_bias(u32 first_key) {
        const u32 heads[2] = {own_query(0).head, own_query(1).head};
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i) {
            const u32 key = BIAS_REACH + first_key + i / 4 * 8 + lane_index() % 4 * 2 + i % 2, r = i % 4 / 2;
            scores[i / 4][i % 4] += p.bias[heads[r] * (2 * BIAS_REACH + 1) + min(key - min(key, position[r]), 2 * BIAS_REACH)];
        }
    }

    // Hides the keys that each query does not see.
    DEVICE void mask(u32 first_key) {
        if constexpr (S::BIASED) add_bias(first_key);
        const u32 all_see_from = first_key_seen(p, tile.position + tile.tokens - 1);
        if (first_key >= all_see_from && first_key + KEYS <= min(tile.position + 1 + tile.keys_ahead, tile.key_end)) return;
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i) {
            const u32 key = first_key + i / 4 * 8 + lane_index() % 4 * 2 + i % 2, own = position[i % 4 / 2];
            const bool seen = key >= first_key_seen(p, own) && key < min(own + 1 + tile.keys_ahead, tile.key_end);
            if (!seen) scores[i / 4][i % 4] = -infinity();
        }
    }

    // Turns the scores into weights, and rescales what came before to the new largest score.
    DEVICE void weigh() {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            float largest = -infinity();
#pragma unroll
            for (int k = 0; k < KEYS / 8; ++k) largest = fmaxf(largest, fmaxf(scores[k][2 * r], scores[k][2 * r + 1]));
            largest = fmaxf(mass[r].largest, __fmul_rn(warp_reduce<4>(largest, Max{}), p.scale));

            const float shrink = fast_exp2(mass[r].largest - largest);
            mass[r] = {largest, __fmul_rn(mass[r].total, shrink)};
#pragma unroll
            for (int i = 0; i < 2 * SUMS; ++i) sums[i / 2][2 * r + i % 2] *= shrink;
#pragma unroll
            for (int i = 0; i < KEYS / 4; ++i) {
                float& score = scores[i / 2][2 * r + i % 2];
                score = fast_exp2(fmaf(score, p.scale, -largest));
                mass[r].total += score;
            }
        }
    }

    // sums += weights V. Two neighbouring accumulators are laid out just as one left operand is.
    DEVICE void accumulate(const HeadRow<D>* values) {
        const int row = lane_index() % 16, column = lane_index() / 16 * 8;
#pragma unroll
        for (int k = 0; k < KEYS / 16; ++k) {
            const float(&left)[4] = scores[2 * k], (&right)[4] = scores[2 * k + 1];
            const u32 weights[4] = {pack_pair(left[0], left[1]), pack_pair(left[2], left[3]),
                                    pack_pair(right[0], right[1]), pack_pair(right[2], right[3])};
#pragma unroll
            for (int run = 0; run < S::RUNS; ++run) {
                if (!S::has_run(run)) continue;
                u32 b[4];
                load_matrices_transposed(b, &values[16 * k + row][S::first_column(run) + column]);
                mma(sums[2 * run], weights, b[0], b[1]);
                mma(sums[2 * run + 1], weights, b[2], b[3]);
            }
        }
    }

    // Ends the step before position `next`, and with it perhaps a segment.
    DEVICE void end_step(u32 next) {
        const bool is_last = next >= tile.key_end;
        if ((next & p.segment_mask) != 0 && !is_last) return;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const Blend blend = absorb(folded_mass[r], {mass[r].largest, warp_reduce<4>(mass[r].total, Sum{})});
#pragma unroll
            for (int i = 0; i < 2 * SUMS; ++i) {
                float& folded = folded_sums[i / 2][2 * r + i % 2];
                folded = blend(folded, sums[i / 2][2 * r + i % 2]);
            }
        }
        clear(sums, mass);
        if (tile.folds && !is_last) return;
        write();
        clear(folded_sums, folded_mass);
        partial += tile.tokens;
    }

    DEVICE void write() const {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const Query own = own_query(r);
            if (!own.present) continue;
            const bool is_whole = tile.partial == NONE;
            const u64 head = u64((is_whole ? tile.row : partial) + own.token) * p.heads + own.head;
            if (!is_whole && S::column_warp() == 0 && lane_index() % 4 == 0) p.partial_masses[head] = folded_mass[r];
            const Mass all = with_sink(folded_mass[r], p.sinks, own.head);
#pragma unroll
            for (int i = 0; i < SUMS; ++i) {
                if (!S::has_run(i / 2)) continue;
                const u64 index = head * D + S::first_column(i / 2) + i % 2 * 8 + lane_index() % 4 * 2;
                const float low = folded_sums[i][2 * r], high = folded_sums[i][2 * r + 1];
                if (is_whole) {
                    *reinterpret_cast<u32*>(p.out + index) = pack_pair(result(low, all, p.value_scale), result(high, all, p.value_scale));
                } else {
                    *reinterpret_cast<Float2*>(p.partial_sums + index) = {low, high};
                }
            }
        }
    }
};

// With one stage, the next keys load while values are used, and the next values while keys are. Past the end it commits
// empty groups, so that each wait still means "all but the newest".
template <class S> DEVICE void walk(WarpAttention<S>& warp, Fetcher<S>& fetcher, const Tile& tile) {
    fetcher.fetch(S::keys(0), false, tile.key_start);
    copy_commit();
    fetcher.fetch(S::values(0), true, tile.key_start);
    copy_commit();
    for (u32 first = tile.key_start; first < tile.key_end; first += S::KEYS) {
        fetcher.find_page(first + S::KEYS);
        copy_wait<1>();
        fetcher.widen(S::keys(0));
        sync_block();
        warp.score(S::keys(0));
        sync_block();
        fetcher.fetch(S::keys(0), false, first + S::KEYS);
        copy_commit();

        warp.gather_scores();
        warp.mask(first);
        warp.weigh();

        copy_wait<1>();
        fetcher.widen(S::values(0));
        sync_block();
        warp.accumulate(S::values(0));
        sync_block();
        fetcher.fetch(S::values(0), true, first + S::KEYS);
        copy_commit();
        warp.end_step(first + S::KEYS);
    }
}

// With two stages a step has one barrier, so warps drift apart, and one's softmax runs beside another's products.
template <class S> DEVICE void walk_pipelined(WarpAttention<S>& warp, Fetcher<S>& fetcher, const Tile& tile) {
    const auto fetch = [&](int stage, u32 first) {
        fetcher.fetch(S::keys(stage), false, first);
        fetcher.fetch(S::values(stage), true, first);
        copy_commit();
        fetcher.find_page(first + S::KEYS);
    };
    fetch(0, tile.key_start);
    int stage = 0;
    for (u32 first = tile.key_start; first < tile.key_end; first += S::KEYS, stage ^= 1) {
        copy_wait<0>();
        fetcher.widen(S::keys(stage));
        fetcher.widen(S::values(stage));
        sync_block();
        fetch(stage ^ 1, first + S::KEYS);
        warp.score(S::keys(stage));
        warp.mask(first);
        warp.weigh();
        warp.accumulate(S::values(stage));
        warp.end_step(first + S::KEYS);
    }
}

// Grid: (tile * groups + group), so that the host's order of tiles, longest first, is the order in which they start.
template <class S> DEVICE void attend(const AttentionParams& p) {
    const Tile tile = p.tiles[blockIdx.x / p.group_count];
    const HeadGroup group = p.groups[blockIdx.x % p.group_count];
    const u8* pool = reinterpret_cast<const u8*>(*p.pool);
    if (tile.tokens == 0) return;
    Fetcher<S> fetcher = {p, tile, pool, group.kv_head};
    fetcher.find_page(tile.key_start);
    WarpAttention<S> warp = {p, tile, group};
    warp.start();
    if constexpr (S::STAGES == 1) {
        walk(warp, fetcher, tile);
    } else {
        walk_pipelined(warp, fetcher, tile);
    }
}

// Told nothing of how many blocks should be resident, ptxas spills to fit one more. attention.rs has the same shapes.
#define ATTENTION_KERNEL(kind, D, query_warps, column_warps, stages, resident)                               \
    KERNEL_RESIDENT(kind##_attention_##D, WARP * query_warps * column_warps, resident, AttentionParams) { \
        attend<Shape<D, query_warps, column_warps, stages>>(p);                                              \
    }

#if !defined(ONLY_HEAD) || ONLY_HEAD == 32
ATTENTION_KERNEL(decode, 32, 1, 4, 1, 4)
ATTENTION_KERNEL(prefill, 32, 4, 1, 1, 3)
#endif
#if !defined(ONLY_HEAD) || ONLY_HEAD == 64
ATTENTION_KERNEL(decode, 64, 1, 4, 1, 3)
ATTENTION_KERNEL(prefill, 64, 4, 1, 1, 2)
// Only encoders have a bias. A text of one token has one key, whose weight no bias changes, so `decode` needs none.
KERNEL_RESIDENT(biased_attention_64, WARP * 4, 2, AttentionParams) { attend<Shape<64, 4, 1, 1, false, true>>(p); }
ATTENTION_KERNEL(pipelined, 64, 4, 1, 2, 2)
ATTENTION_KERNEL(pipelined_wide, 64, 8, 1, 2, 1)
#endif
#if !defined(ONLY_HEAD) || ONLY_HEAD == 96
ATTENTION_KERNEL(decode, 96, 1, 4, 1, 3)
ATTENTION_KERNEL(prefill, 96, 4, 1, 1, 2)
#endif
#if !defined(ONLY_HEAD) || ONLY_HEAD == 128
ATTENTION_KERNEL(decode, 128, 1, 4, 1, 3)
// Before sm_80 a copy passes through registers, which leaves too few for the queries.
KERNEL_RESIDENT(lean_attention_128, WARP * 4, 1, AttentionParams) { attend<Shape<128, 4, 1, 1, true>>(p); }
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
ATTENTION_KERNEL(prefill, 128, 4, 1, 1, 2)
#endif
ATTENTION_KERNEL(pipelined, 128, 4, 1, 2, 2)
ATTENTION_KERNEL(pipelined_wide, 128, 8, 1, 2, 1)
#endif
#if !defined(ONLY_HEAD) || ONLY_HEAD == 256
ATTENTION_KERNEL(decode, 256, 1, 4, 1, 2)
ATTENTION_KERNEL(prefill, 256, 2, 2, 1, 2)
#endif
#if !defined(ONLY_HEAD) || ONLY_HEAD == 512
ATTENTION_KERNEL(decode, 512, 1, 4, 1, 2)
ATTENTION_KERNEL(prefill, 512, 1, 4, 1, 2)
#endif

// Grid: (split row, head).
KERNEL(merge_splits, MERGE_THREADS, MergeParams) {
    const Split split = p.splits[blockIdx.x];
    if (split.partials == 0) return;
    for (u32 column = threadIdx.x; column < p.head_dim; column += MERGE_THREADS) {
        Mass mass = {NO_SCORE, 0};
        float sum = 0;
#pragma unroll 8
        for (u32 i = 0; i < split.partials; ++i) {
            const u64 head = u64(split.first_partial + i * split.stride) * p.heads + blockIdx.y;
            sum = absorb(mass, p.partial_masses[head])(sum, p.partial_sums[head * p.head_dim + column]);
        }
        mass = with_sink(mass, p.sinks, blockIdx.y);
        p.out[(u64(split.row) * p.heads + blockIdx.y) * p.head_dim + column] = to_half(result(sum, mass, p.value_scale));
    }
}
