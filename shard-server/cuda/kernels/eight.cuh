// Eight neighbours in a row, widened for arithmetic, and the functions that follow a matrix product.
#pragma once
#include "params.cuh"

struct Eight {
    float at[8];
};

DEVICE Eight operator+(Eight x, const Eight& y) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] += y.at[i];
    return x;
}

DEVICE Eight widen_eight(const Vec16& packed) {
    Eight x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const Float2 pair = unpack_pair(packed.words[i]);
        x.at[2 * i] = pair.x;
        x.at[2 * i + 1] = pair.y;
    }
    return x;
}

DEVICE Eight load_eight(const half_t* from) { return widen_eight(load16(from)); }

DEVICE Eight load_eight(const float* from) {
    const Vec16 low = load16(from), high = load16(from + 4);
    Eight x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        x.at[i] = float_from_bits(low.words[i]);
        x.at[i + 4] = float_from_bits(high.words[i]);
    }
    return x;
}

DEVICE void store_eight(half_t* to, const Eight& x) {
    Vec16 packed;
#pragma unroll
    for (int i = 0; i < 4; ++i) packed.words[i] = pack_pair(x.at[2 * i], x.at[2 * i + 1]);
    store16(to, packed);
}

DEVICE void store_eight(float* to, const Eight& x) {
    Vec16 low, high;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        low.words[i] = float_bits(x.at[i]);
        high.words[i] = float_bits(x.at[i + 4]);
    }
    store16(to, low);
    store16(to + 4, high);
}

DEVICE void store_eight(const Target& to, u64 index, const Eight& x) {
    to.floats ? store_eight(to.floats + index, x) : store_eight(to.halves + index, x);
}

// factor * sigmoid(x)
DEVICE float times_sigmoid(float factor, float x) { return __fdividef(factor, 1 + __expf(-x)); }

DEVICE float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }

DEVICE float gate(float g, float up, const Gating& gating) {
    float x = g;
    if (gating.kind == GATE_GELU_TANH) {
        x = 1.5957691f * (g + 0.044715f * g * g * g);
        up *= gating.alpha;
    }
    if (gating.kind == GATE_CLAMPED) {
        g = fminf(g, gating.limit);
        x = gating.alpha * g;
        up = fminf(fmaxf(up, -gating.limit), gating.limit) + 1;
    }
    const float product = (gating.kind == GATE_GELU ? gelu(g) : times_sigmoid(g, x)) * up;
    // This is where a model trained in bfloat16 is likeliest to outgrow float16.
    return HALF_IS_BF16 ? product : fminf(fmaxf(product, -65504.0f), 65504.0f);
}

// Each takes zero to zero, so a row's padding stays as it is.
DEVICE float activate(float x, u32 activation) {
    if (activation == GELU) return gelu(x);
    if (activation == GELU_TANH) return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    if (activation == SILU) return times_sigmoid(x, x);
    if (activation == QUICK_GELU) return times_sigmoid(x, 1.702f * x);
    if (activation == RELU) return fmaxf(x, 0.0f);
    return activation == TANH ? tanhf(x) : x;
}

// The entry of a row's token in this rank's part of the vocabulary. Any other token gives one past `token_count`,
// since a token below `first_token` wraps around.
DEVICE u32 find_entry(const EmbedParams& p) {
    const Row row = p.rows[blockIdx.x];
    return (row.slot == NONE ? NONE : p.tokens[u64(row.slot) * p.sequence_tokens + row.position]) - p.first_token;
}
