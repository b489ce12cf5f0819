// Chooses or scores tokens by the rules of the CPU's sampler, with its random function, and without sorting.
//
// A block takes one row of logits at a time. Every pass over a row gives each thread the same tokens, so barriers are
// needed only where a thread touches a token of another's. Nothing depends on the order in which atomics land.
#include "block.cuh"
#include "params.cuh"

// Stands for the log of zero, which JSON cannot carry.
constexpr float LEAST_LOGPROB = -9999.0f;
// Keeps an extreme penalty from making a logit infinite.
constexpr float LARGEST_LOGIT = 1e30f;
constexpr u32 BUCKETS = 2048;

DEVICE float excluded() { return -infinity(); }

// A sum of 64 bits made with 32-bit atomics, since shared memory has no native wider ones.
struct Bucket {
    u32 low, high;

    DEVICE void add(u64 weight) {
        const u32 before = atomic_add(&low, u32(weight));
        const u32 carried = u32((weight + before) >> 32);
        if (carried != 0) atomic_add(&high, carried);
    }

    DEVICE u64 total() const { return u64(high) << 32 | low; }
};

struct SampleShared {
    Bucket buckets[BUCKETS];
    u64 wide[WARP];
    float narrow[WARP];
    // The bucket in which a filter's target falls, and the weight of those before it.
    u64 weight_before;
    u32 bucket;
};
static_assert(sizeof(SampleShared) <= SAMPLE_SHARED_BYTES && BUCKETS == 2 * SAMPLE_THREADS, "");

DEVICE SampleShared& sample_shared() { return *shared_memory<SampleShared>(); }
DEVICE float block_sum(float value) { return block_reduce<SAMPLE_THREADS>(value, Sum{}, sample_shared().narrow); }

template <class Visit> DEVICE void for_each_index(u32 count, Visit visit) {
#pragma unroll 4
    for (u32 index = threadIdx.x; index < count; index += SAMPLE_THREADS) visit(index);
}

// One block reads a whole row, so a pass takes as long as its loads wait. Each thread has several on the way.
template <class Visit> DEVICE void for_each_logit(const float* logits, u32 vocab, Visit visit) {
    // Sixteen would spill registers.
    constexpr u32 AT_ONCE = 8;
    for (u32 first = threadIdx.x; first < vocab; first += AT_ONCE * SAMPLE_THREADS) {
        float loaded[AT_ONCE];
#pragma unroll
        for (u32 i = 0; i < AT_ONCE; ++i) {
            loaded[i] = first + i * SAMPLE_THREADS < vocab ? logits[first + i * SAMPLE_THREADS] : 0;
        }
#pragma unroll
        for (u32 i = 0; i < AT_ONCE; ++i) {
            if (first + i * SAMPLE_THREADS < vocab) visit(first + i * SAMPLE_THREADS, loaded[i]);
        }
    }
}

DEVICE bool has_bit(const u32* bits, u32 index) { return bits[index / 32] >> index % 32 & 1; }

// The random function: SplitMix64 of seed, position and token.

constexpr u64 GOLDEN_RATIO = 0x9e3779b97f4a7c15;

DEVICE u64 mix(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

DEVICE u64 random_key(u64 seed, u32 position) { return mix(mix(seed + GOLDEN_RATIO) + position * GOLDEN_RATIO); }
DEVICE u32 random_bits(u64 key, u32 token) { return u32(mix(key + token * GOLDEN_RATIO) >> 32); }
DEVICE float uniform(u64 key, u32 token) { return (float(random_bits(key, token)) + 0.5f) / 4294967296.0f; }
// Finite even where `uniform` rounds to one, so that the only token left can still be drawn.
DEVICE float gumbel(float uniform) { return fmaxf(-logf(-log1pf(-uniform)), -1000.0f); }

struct Candidate {
    float value;
    u32 token;
};

// The token of highest value, and of those the first. A NaN never wins. If all are excluded, token 0 is given.
template <class Value> DEVICE Candidate find_best(const float* logits, u32 vocab, Value value_of) {
    Candidate best = {excluded(), 0};
    for_each_logit(logits, vocab, [&](u32 token, float logit) {
        const float value = value_of(token, logit);
        if (value > best.value) best = {value, token};
    });
    // As integers, these bits have the order of the floats. Adding zero first makes -0 and +0 a tie.
    const auto reorder = [](u32 bits, bool negative) { return negative ? ~bits : bits ^ 0x80000000; };
    const u32 bits = float_bits(best.value + 0.0f);
    const u64 own = u64(reorder(bits, bits >> 31)) << 32 | ~best.token;
    const u64 winner = block_reduce<SAMPLE_THREADS>(own, Max{}, sample_shared().wide);
    return {float_from_bits(reorder(u32(winner >> 32), !(winner >> 63))), ~u32(winner)};
}

DEVICE Candidate find_likeliest(const float* logits, u32 vocab) {
    return find_best(logits, vocab, [](u32, float logit) { return logit; });
}

// Penalises each token of the history once. A count holds two flags above the number that the frequency penalty uses.
DEVICE void penalise(float* logits, u32* counts, const u32* history, u32 length, const Rules& rules) {
    constexpr u32 SEEN = 1u << 31, IN_OUTPUT = 1u << 30;
    for_each_index(length, [&](u32 position) {
        const bool in_output = position >= rules.prompt_length;
        atomic_or(&counts[history[position]], in_output ? SEEN | IN_OUTPUT : SEEN);
        if (in_output || rules.frequency_by_share) atomic_add(&counts[history[position]], 1u);
    });
    sync_block();
    for_each_index(length, [&](u32 position) {
        // The first thread to reach a token takes its count, and leaves zero for the rest and for the next pick.
        const u32 token = history[position], count = atomic_exchange(&counts[token], 0u);
        if (count == 0) return;
        float logit = logits[token];
        logit = logit > 0 ? logit / rules.repetition_penalty : logit * rules.repetition_penalty;
        logit -= rules.frequency_penalty * (float(count % IN_OUTPUT) / (rules.frequency_by_share ? length : 1));
        logit -= count & IN_OUTPUT ? rules.presence_penalty : 0;
        logits[token] = fminf(fmaxf(logit, -LARGEST_LOGIT), LARGEST_LOGIT);
    });
    sync_block();
}

// Applies the rules that come before temperature. Gives `raw` itself if there are none.
DEVICE const float* adjust(const SampleParams& p, const float* raw, float* logits, Pick pick, const u32* mask) {
    const Rules& rules = p.rules[pick.slot];
    const bool penalised = rules.repetition_penalty != 1 || rules.frequency_penalty != 0 || rules.presence_penalty != 0;
    const bool too_short = pick.position - rules.prompt_length < rules.min_tokens, biased = rules.has_bias;
    if (!biased && !penalised && !too_short && !mask) return raw;

    const float* bias = p.biases + u64(pick.slot) * p.vocab;
    for_each_index(p.vocab, [&](u32 token) { logits[token] = raw[token] + (biased ? bias[token] : 0); });
    if (penalised) {
        const u32* history = p.tokens + u64(pick.slot) * p.sequence_tokens;
        penalise(logits, p.counts + u64(blockIdx.x) * p.vocab, history, pick.position, rules);
    }
    if (too_short) {
        const u32* end_tokens = p.end_tokens + u64(pick.slot) * p.mask_words;
        for_each_index(p.vocab, [&](u32 token) {
            if (has_bit(end_tokens, token)) logits[token] = excluded();
        });
    }
    if (mask) {
        // A mask outranks every other rule, even where they leave none of its tokens.
        for_each_index(p.vocab, [&](u32 token) {
            logits[token] = has_bit(mask, token) ? fmaxf(logits[token], -LARGEST_LOGIT) : excluded();
        });
    }
    return logits;
}

// The weight of this thread's two buckets and of all before them, and the weight of all buckets.
struct RunningWeight {
    u64 through_own, total;
};

DEVICE RunningWeight scan_buckets(u64 own) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const u64 earlier = shuffle_up(own, distance);
        if (lane_index() >= distance) own += earlier;
    }
    u64* of_warps = sample_shared().wide;
    if (lane_index() == WARP - 1) of_warps[warp_index()] = own;
    sync_block();
    const u64 of_warp = of_warps[lane_index()];
    sync_block();
    return {own + warp_reduce(lane_index() < warp_index() ? of_warp : 0, Sum{}), warp_reduce(of_warp, Sum{})};
}

// What a filter keeps: so many tokens, or if that is zero, this share of the probability.
struct Quota {
    u32 tokens;
    float share;
};

// Probabilities are in fixed point, where a sum does not depend on its order. 2^40 leaves room for 2^24 tokens.
DEVICE u64 weight_of(float logit) { return u64(expf(logit) * 1099511627776.0f); }
DEVICE u64 share_of(u64 total, float share) { return Max{}(u64(double(share) * double(total)), u64(1)); }

// The least distance from `centre` within which the tokens fill the quota, or infinity if they never do.
//
// Distances are not negative, so their bits have their order, and a radix select finds the limit in three passes.
DEVICE float find_limit(const float* logits, u32 vocab, float centre, Quota quota) {
    SampleShared& shared = sample_shared();
    Bucket* own = shared.buckets + 2 * threadIdx.x;
    u64 wanted = quota.tokens;
    u32 limit = 0;
    for (int known = 31; known > 0;) {
        const int shift = max(known - 11, 0);
        own[0] = own[1] = {0, 0};
        sync_block();
        for_each_logit(logits, vocab, [&](u32, float logit) {
            const u32 rest = float_bits(fabsf(logit - centre)) ^ limit;
            if (!(logit > excluded()) || rest >> known != 0) return;
            const u64 weight = quota.tokens != 0 ? 1 : weight_of(logit);
            if (weight != 0) shared.buckets[rest >> shift].add(weight);
        });
        sync_block();

        const u64 first = own[0].total(), second = own[1].total();
        const RunningWeight running = scan_buckets(first + second);
        if (wanted == 0) wanted = share_of(running.total, quota.share);
        if (wanted > running.total) return infinity();
        const u64 before = running.through_own - first - second;
        if (before < wanted && wanted <= running.through_own) {
            const bool in_second = before + first < wanted;
            shared.bucket = 2 * threadIdx.x + in_second;
            shared.weight_before = in_second ? before + first : before;
        }
        sync_block();
        limit |= shared.bucket << shift;
        wanted -= shared.weight_before;
        known = shift;
    }
    return float_from_bits(limit);
}

DEVICE void exclude_beyond(float* logits, u32 vocab, float centre, float limit) {
    for_each_logit(logits, vocab, [&](u32 token, float logit) {
        if (fabsf(logit - centre) > limit) logits[token] = excluded();
    });
}

// A token's surprise equals the entropy where its logit equals this.
DEVICE float mean_logit(const float* logits, u32 vocab) {
    float total = 0, weighted = 0;
    for_each_logit(logits, vocab, [&](u32, float logit) {
        const float weight = expf(logit);
        if (weight > 0) total += weight, weighted += weight * logit;
    });
    total = block_sum(total);
    return block_sum(weighted) / total;
}

// Unless something after top-p needs the whole nucleus, it is cheaper to ask whether the token drawn is in it.
DEVICE bool needs_whole_nucleus(const Rules& rules) {
    return rules.min_p > 0 || rules.typical_p < 1 || rules.logprobs == LOGPROBS_PROCESSED;
}

DEVICE bool in_nucleus(const float* logits, u32 vocab, float drawn, float top_p) {
    u64 total = 0, above = 0;
    for_each_logit(logits, vocab, [&](u32, float logit) {
        const u64 weight = logit > excluded() ? weight_of(logit) : 0;
        total += weight, above += logit > drawn ? weight : 0;
    });
    total = block_reduce<SAMPLE_THREADS>(total, Sum{}, sample_shared().wide);
    return block_reduce<SAMPLE_THREADS>(above, Sum{}, sample_shared().wide) < share_of(total, top_p);
}

// Applies the filters to logits whose largest is zero. Each keeps the tokens nearest to some logit, and their ties.
DEVICE void filter(float* logits, u32 vocab, const Rules& rules) {
    const auto keep = [&](float centre, Quota quota) {
        exclude_beyond(logits, vocab, centre, find_limit(logits, vocab, centre, quota));
    };
    if (rules.top_k > 0 && rules.top_k < vocab) keep(0, {rules.top_k, 0});
    if (rules.top_p < 1 && needs_whole_nucleus(rules)) keep(0, {0, rules.top_p});
    if (rules.min_p > 0) exclude_beyond(logits, vocab, 0, -logf(rules.min_p));
    if (rules.typical_p < 1) keep(mean_logit(logits, vocab), {0, rules.typical_p});
}

// The arg-max of logit plus noise, among logits above `floor`. `mark` is a score that one of them is known to reach.
DEVICE u32 draw(const float* logits, u32 vocab, u64 key, float floor, float mark) {
    return find_best(logits, vocab, [&](u32 token, float logit) {
        if (!(logit > floor)) return excluded();
        // The noise is below -log(u), so nearly every token is out of reach without its logarithms.
        const float u = uniform(key, token);
        return u > 2 * __expf(logit - mark) ? excluded() : logit + gumbel(u);
    }).token;
}

// Fills in the log-probability of `token` under `logits`, and the likeliest tokens.
DEVICE void describe(const float* logits, u32 vocab, u32 token, u32 alternatives, ScoredToken& choice) {
    Candidate next = find_likeliest(logits, vocab);
    const float largest = next.value;
    float total = 0;
    for_each_logit(logits, vocab, [&](u32, float logit) { total += expf(logit - largest); });
    const float log_total = logf(block_sum(total));
    // `fmaxf` also replaces a NaN.
    const auto logprob = [&](float logit) { return fmaxf(logit - largest - log_total, LEAST_LOGPROB); };

    u32 count = 0;
    while (count < alternatives && next.value > excluded()) {
        if (threadIdx.x == 0) {
            choice.alternative_tokens[count] = next.token;
            choice.alternative_logprobs[count] = logprob(next.value);
        }
        if (++count == alternatives) break;
        const Candidate last = next;
        next = find_best(logits, vocab, [&](u32 other, float logit) {
            return logit < last.value || (logit == last.value && other > last.token) ? logit : excluded();
        });
    }
    if (threadIdx.x == 0) {
        choice.logprob = logprob(logits[token]);
        choice.alternative_count = count;
    }
}

// A pick's logits for the whole vocabulary, of which each rank made a part.
DEVICE const float* whole_logits(const SampleParams& p, u32 index) {
    if (p.ranks == 1) return p.logits + u64(index) * p.logit_stride;
    float* joined = p.joined + u64(blockIdx.x) * p.vocab;
    for (u32 rank = 0; rank < p.ranks; ++rank) {
        const float* part = p.logits + (u64(rank) * p.count + index) * p.logit_stride;
        const u32 start = p.rank_starts[rank];
        for_each_index(p.rank_starts[rank + 1] - start, [&](u32 token) { joined[start + token] = part[token]; });
    }
    sync_block();
    return joined;
}

// A token, and the logits that it was chosen from.
struct Sampled {
    u32 token;
    const float* logits;
};

DEVICE Sampled sample_token(const SampleParams& p, const float* raw, u32 index) {
    const Pick pick = p.picks[index];
    const Rules& rules = p.rules[pick.slot];
    const bool masked = p.mask_of && p.mask_of[index] != NONE;
    const u32* mask = masked ? p.masks + u64(p.mask_of[index]) * p.mask_words : nullptr;
    float* logits = p.processed + u64(blockIdx.x) * p.vocab;
    const float* adjusted = adjust(p, raw, logits, pick, mask);
    const Candidate top = find_likeliest(adjusted, p.vocab);
    const float temperature = rules.temperature;
    if (!(temperature > 0 && fabsf(top.value) < infinity())) return {top.token, adjusted};

    for_each_logit(adjusted, p.vocab, [&](u32 token, float logit) {
        logits[token] = (logit - top.value) / temperature;
    });
    filter(logits, p.vocab, rules);
    sync_block();
    const u64 key = random_key(rules.seed, pick.position);
    const float mark = logits[top.token] + gumbel(uniform(key, top.token));
    const bool checked = rules.top_p < 1 && !needs_whole_nucleus(rules);
    // If a token is outside the nucleus, so is every one that is no likelier.
    for (float floor = excluded();;) {
        const u32 token = draw(logits, p.vocab, key, floor, mark);
        floor = logits[token];
        if (!checked || !(floor < 0) || in_nucleus(logits, p.vocab, floor, rules.top_p)) return {token, logits};
    }
}

// Grid: at most as many blocks as the workspaces have rows. Shared memory: a `SampleShared`.
KERNEL_RESIDENT(sample, SAMPLE_THREADS, 1, SampleParams) {
    for (u32 index = blockIdx.x; index < p.count; index += gridDim.x) {
        const Pick pick = p.picks[index];
        const Rules& rules = p.rules[pick.slot];
        const float* raw = whole_logits(p, index);
        const bool in_prompt = pick.position < rules.prompt_length;
        const Sampled sampled = in_prompt ? Sampled{p.tokens[u64(pick.slot) * p.sequence_tokens + pick.position], raw}
                                          : sample_token(p, raw, index);
        ScoredToken& choice = p.choices[index];
        if (threadIdx.x == 0) {
            choice.token = p.chosen[index] = sampled.token;
            choice.logprob = 0;
            choice.alternative_count = 0;
        }
        if (in_prompt || rules.logprobs != LOGPROBS_NONE) {
            const float* logits = rules.logprobs == LOGPROBS_PROCESSED ? sampled.logits : raw;
            describe(logits, p.vocab, sampled.token, min(rules.alternatives, ALTERNATIVES), choice);
        }
        // The next pick writes over the workspaces.
        sync_block();
    }
}
