// Attention over paged keys and values, on tensor cores, with an online softmax.
//
// A query is a (token, head) pair, and the heads that share a KV head share a tile, so keys are read once for a whole
// group. A block of four warps walks its keys 64 at a time, and each warp fetches one page of them. The two kernels
// differ in how the warps divide the arithmetic:
//
//   prefill   each warp has 16 queries of its own, and all 64 keys
//   decode    all warps have the heads of one token, and each has only the page that it fetched
//
// So decoding warps never wait for one another until the end. A long context is also split among blocks, whose partial
// results `merge_splits` combines.
#include "block.cuh"
#include "params.cuh"

constexpr int ATTENTION_WARPS = ATTENTION_THREADS / WARP;
static_assert(ATTENTION_WARPS * PAGE_TOKENS == TILE_KEYS && ATTENTION_WARPS * WARP_QUERIES == PREFILL_QUERIES, "");

// Below any score, yet finite, so that a query that has seen no key needs no special case.
constexpr float NO_SCORE = -1e30f;

// The padding puts the eight rows of a matrix in different banks.
template <int D> using KeyRow = half_t[D + KEY_PADDING];

template <int D> struct Staged {
    KeyRow<D> keys[TILE_KEYS];
    KeyRow<D> values[TILE_KEYS];
};

// One of a lane's two queries: rows g and g + 8 of its warp's matrices.
struct Query {
    bool present;
    u32 row;
    u32 head;
    u32 position;
};

DEVICE Query find_query(const Tile& tile, const HeadGroup& group, u32 index) {
    const u32 token = index / group.heads;
    return {token < tile.tokens, tile.row + token, group.first_head + index % group.heads, tile.position + token};
}

DEVICE u32 first_key_seen(const AttentionParams& p, u32 position) { return position - min(position, p.keys_behind); }

// Starts copying a page's keys or values, from position `first` on. Rows past `end` repeat the last real one: they are
// masked later, but a weight of zero would not cancel a NaN that an earlier owner left in the page.
template <int D> DEVICE void fetch_page(KeyRow<D>* to, const half_t* page, u32 first, u32 end) {
    constexpr int CHUNKS_A_ROW = D / 8;
#pragma unroll
    for (int i = 0; i < PAGE_TOKENS * CHUNKS_A_ROW / WARP; ++i) {
        const int chunk = i * WARP + lane_index(), row = chunk / CHUNKS_A_ROW, column = chunk % CHUNKS_A_ROW * 8;
        copy_async(&to[row][column], page + min(first + row, end - 1) % PAGE_TOKENS * D + column);
    }
}

// A warp's 16 queries and their running softmax, in registers. It takes KEYS keys at a time.
template <int D, int KEYS> struct WarpAttention {
    Query query[2];
    u32 q[D / 16][4];
    float scores[KEYS / 8][4];
    float sums[D / 8][4];
    // The totals cover only this lane's columns until the end of `walk`.
    Mass mass[2];

    DEVICE void start(const AttentionParams& p, const Tile& tile, const HeadGroup& group, u32 first_query) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            query[r] = find_query(tile, group, first_query + lane_index() / 4 + 8 * r);
            mass[r] = {NO_SCORE, 0};
            const u64 head = u64(query[r].row) * (p.heads + 2 * p.kv_heads) + query[r].head;
            const u32* pairs = reinterpret_cast<const u32*>(p.qkv + head * D) + lane_index() % 4;
#pragma unroll
            for (int i = 0; i < D / 8; ++i) q[i / 2][i % 2 * 2 + r] = query[r].present ? pairs[4 * i] : 0;
        }
#pragma unroll
        for (int i = 0; i < D / 2; ++i) sums[i / 4][i % 4] = 0;
    }

    // scores = Q K^T
    DEVICE void score(const KeyRow<D>* keys) {
        const int row = lane_index() / 16 * 8 + lane_index() % 8, column = lane_index() / 8 % 2 * 8;
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i) scores[i / 4][i % 4] = 0;
#pragma unroll
        for (int d = 0; d < D / 16; ++d) {
#pragma unroll
            for (int k = 0; k < KEYS / 16; ++k) {
                u32 b[4];
                load_matrices(b, &keys[16 * k + row][16 * d + column]);
                mma(scores[2 * k], q[d], b[0], b[1]);
                mma(scores[2 * k + 1], q[d], b[2], b[3]);
            }
        }
    }

    // Hides the keys that each query does not see.
    DEVICE void mask(const AttentionParams& p, u32 first_key, u32 key_end) {
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i) {
            const u32 key = first_key + i / 4 * 8 + lane_index() % 4 * 2 + i % 2, position = query[i % 4 / 2].position;
            const bool seen = key >= first_key_seen(p, position) && key < min(position + 1 + p.keys_ahead, key_end);
            if (!seen) scores[i / 4][i % 4] = -infinity();
        }
    }

    // Turns the scores into weights, and rescales what came before to the new largest score.
    DEVICE void weigh(float scale) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            float largest = -infinity();
#pragma unroll
            for (int k = 0; k < KEYS / 8; ++k) largest = fmaxf(largest, fmaxf(scores[k][2 * r], scores[k][2 * r + 1]));
            largest = fmaxf(mass[r].largest, warp_reduce<4>(largest, Max{}) * scale);

            const float shrink = fast_exp2(mass[r].largest - largest);
            mass[r] = {largest, mass[r].total * shrink};
#pragma unroll
            for (int i = 0; i < D / 4; ++i) sums[i / 2][2 * r + i % 2] *= shrink;
#pragma unroll
            for (int i = 0; i < KEYS / 4; ++i) {
                float& score = scores[i / 2][2 * r + i % 2];
                score = fast_exp2(score * scale - largest);
                mass[r].total += score;
            }
        }
    }

    // sums += weights V. Two neighbouring accumulators are laid out just as one left operand is.
    DEVICE void accumulate(const KeyRow<D>* values) {
        const int row = lane_index() % 16, column = lane_index() / 16 * 8;
#pragma unroll
        for (int k = 0; k < KEYS / 16; ++k) {
            const float(&left)[4] = scores[2 * k], (&right)[4] = scores[2 * k + 1];
            const u32 weights[4] = {pack_pair(left[0], left[1]), pack_pair(left[2], left[3]),
                                    pack_pair(right[0], right[1]), pack_pair(right[2], right[3])};
#pragma unroll
            for (int d = 0; d < D / 16; ++d) {
                u32 b[4];
                load_matrices_transposed(b, &values[16 * k + row][16 * d + column]);
                mma(sums[2 * d], weights, b[0], b[1]);
                mma(sums[2 * d + 1], weights, b[2], b[3]);
            }
        }
    }

    // Attends to the tile's keys. The next keys load while values are used, and the next values while keys are.
    DEVICE void walk(const AttentionParams& p, const Tile& tile, const HeadGroup& group) {
        constexpr bool ALONE = KEYS == PAGE_TOKENS;
        const auto sync_readers = [] { ALONE ? sync_warp() : sync_block(); };
        Staged<D>& staged = *shared_memory<Staged<D>>();
        const u32 fetched = warp_index() * PAGE_TOKENS, read = ALONE ? fetched : 0;
        const auto find_page = [&](u32 first) {
            const u32 index = min(first + fetched, tile.key_end - 1) / PAGE_TOKENS;
            const u64 page = p.page_tables[u64(tile.slot) * p.sequence_pages + index];
            return p.pages + (page * p.kv_heads + group.kv_head) * (2 * PAGE_TOKENS * D);
        };
        // Past the end it commits an empty group, so that each wait still means "all but the newest".
        const auto fetch = [&](KeyRow<D>* to, const half_t* from, u32 first) {
            if (first + read < tile.key_end) fetch_page<D>(to + fetched, from, first + fetched, tile.key_end);
            copy_commit();
        };

        const u32 start = max(tile.key_start, first_key_seen(p, tile.position) / TILE_KEYS * TILE_KEYS);
        const half_t* page = find_page(start);
        fetch(staged.keys, page, start);
        fetch(staged.values, page + PAGE_TOKENS * D, start);
        const u32 all_see_from = first_key_seen(p, tile.position + tile.tokens - 1);
        const u32 all_see_until = min(tile.position + 1 + p.keys_ahead, tile.key_end);
        for (u32 first = start; first + read < tile.key_end; first += TILE_KEYS) {
            page = find_page(first + TILE_KEYS);
            copy_wait<1>();
            sync_readers();
            score(staged.keys + read);
            sync_readers();
            fetch(staged.keys, page, first + TILE_KEYS);

            if (first + read < all_see_from || first + read + KEYS > all_see_until) mask(p, first + read, tile.key_end);
            weigh(p.scale);

            copy_wait<1>();
            sync_readers();
            accumulate(staged.values + read);
            sync_readers();
            fetch(staged.values, page + PAGE_TOKENS * D, first + TILE_KEYS);
        }
#pragma unroll
        for (int r = 0; r < 2; ++r) mass[r].total = warp_reduce<4>(mass[r].total, Sum{});
    }
};

// One column of attention over some of the keys, not yet divided by its total.
struct Partial {
    Mass mass = {NO_SCORE, 0};
    float sum = 0;

    DEVICE void absorb(Mass other, float other_sum) {
        const float largest = fmaxf(mass.largest, other.largest);
        const float ours = fast_exp2(mass.largest - largest), theirs = fast_exp2(other.largest - largest);
        mass = {largest, mass.total * ours + other.total * theirs};
        sum = sum * ours + other_sum * theirs;
    }

    DEVICE half_t result() const { return to_half(__fdividef(sum, mass.total)); }
};

template <int D> DEVICE void prefill(const AttentionParams& p, const Tile& tile, const HeadGroup& group) {
    WarpAttention<D, TILE_KEYS> warp;
    warp.start(p, tile, group, warp_index() * WARP_QUERIES);
    warp.walk(p, tile, group);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        if (!warp.query[r].present) continue;
        const u64 head = u64(warp.query[r].row) * p.heads + warp.query[r].head;
        u32* pairs = reinterpret_cast<u32*>(p.out + head * D) + lane_index() % 4;
        const float share = __fdividef(1.0f, warp.mass[r].total);
#pragma unroll
        for (int i = 0; i < D / 8; ++i) {
            pairs[4 * i] = pack_pair(warp.sums[i][2 * r] * share, warp.sums[i][2 * r + 1] * share);
        }
    }
}

// Where decoding warps pool their results, once the keys and values are no longer needed.
template <int D> struct Pooled {
    float sums[ATTENTION_WARPS][WARP_QUERIES][D];
    Mass masses[ATTENTION_WARPS][WARP_QUERIES];
};

template <int D> DEVICE void decode(const AttentionParams& p, const Tile& tile, const HeadGroup& group) {
    WarpAttention<D, PAGE_TOKENS> warp;
    warp.start(p, tile, group, 0);
    warp.walk(p, tile, group);

    static_assert(sizeof(Pooled<D>) <= sizeof(Staged<D>), "");
    Pooled<D>& pooled = *shared_memory<Pooled<D>>();
    sync_block();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        if (!warp.query[r].present) continue;
        const int query = lane_index() / 4 + 8 * r;
        if (lane_index() % 4 == 0) pooled.masses[warp_index()][query] = warp.mass[r];
        float* sums = pooled.sums[warp_index()][query] + lane_index() % 4 * 2;
#pragma unroll
        for (int i = 0; i < D / 4; ++i) sums[i / 2 * 8 + i % 2] = warp.sums[i / 2][2 * r + i % 2];
    }
    sync_block();

    for (u32 item = threadIdx.x; item < group.heads * D; item += ATTENTION_THREADS) {
        const u32 query = item / D, column = item % D, head = group.first_head + query;
        Partial partial;
#pragma unroll
        for (int w = 0; w < ATTENTION_WARPS; ++w) {
            partial.absorb(pooled.masses[w][query], pooled.sums[w][query][column]);
        }
        if (tile.partial == NONE) {
            p.out[(u64(tile.row) * p.heads + head) * D + column] = partial.result();
        } else {
            const u64 index = u64(tile.partial) * p.heads + head;
            p.partial_sums[index * D + column] = partial.sum;
            if (column == 0) p.partial_masses[index] = partial.mass;
        }
    }
}

// Grid: (tile * groups + group), so that the host's order of tiles, longest first, is the order in which they start.
// Shared memory: a `Staged<D>`. Told nothing of how many blocks should be resident, ptxas spills to fit one more.
#define ATTENTION_KERNEL(kind, D, resident)                                               \
    KERNEL_RESIDENT(kind##_attention_##D, ATTENTION_THREADS, resident, AttentionParams) { \
        const Tile tile = p.tiles[blockIdx.x / p.group_count];                            \
        const HeadGroup group = p.groups[blockIdx.x % p.group_count];                     \
        if (tile.tokens > 0) kind<D>(p, tile, group);                                     \
    }

ATTENTION_KERNEL(prefill, 32, 4)
ATTENTION_KERNEL(prefill, 64, 3)
ATTENTION_KERNEL(prefill, 96, 2)
ATTENTION_KERNEL(prefill, 128, 2)
ATTENTION_KERNEL(decode, 32, 4)
ATTENTION_KERNEL(decode, 64, 4)
ATTENTION_KERNEL(decode, 96, 3)
ATTENTION_KERNEL(decode, 128, 3)

// Grid: (split row, head), with a thread for each column.
KERNEL(merge_splits, ATTENTION_THREADS, MergeParams) {
    const Split split = p.splits[blockIdx.x];
    const u32 head = blockIdx.y, column = threadIdx.x;
    if (split.partials == 0 || column >= p.head_dim) return;
    Partial partial;
#pragma unroll 8
    for (u32 i = 0; i < split.partials; ++i) {
        const u64 index = u64(split.first_partial + i) * p.heads + head;
        partial.absorb(p.partial_masses[index], p.partial_sums[index * p.head_dim + column]);
    }
    p.out[(u64(split.row) * p.heads + head) * p.head_dim + column] = partial.result();
}
