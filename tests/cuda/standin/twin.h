// The CPU twin of the `instruction` layer of primitives.cuh, and of what NVRTC has built in.
#pragma once

#include <math.h>

#include "fibers.h"

#define __device__
#define __forceinline__ inline
#define __noinline__
#define __restrict__
#define DEVICE inline

#define threadIdx standin::running.thread
#define blockIdx standin::running.block
#define blockDim standin::running.block_size
#define gridDim standin::running.grid_size

#define KERNEL(name, threads, Params)                                                           \
    static void name(const Params p);                                                           \
    static const bool name##_is_registered = standin::register_kernel(                          \
        {#name, HALF_IS_BF16, threads, sizeof(Params), [](const void* p) { name(*(Params*)p); }, \
         [](void* p) { __builtin_clear_padding((Params*)p); }});                                \
    static void name(const Params p)
#define KERNEL_RESIDENT(name, threads, blocks, Params) KERNEL(name, threads, Params)

// As in CUDA, a signed and an unsigned operand compare as unsigned.
template <class A, class B, class T = decltype(A() + B())> T min(A a, B b) { return T(b) < T(a) ? b : a; }
template <class A, class B, class T = decltype(A() + B())> T max(A a, B b) { return T(a) < T(b) ? b : a; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline u32 __umulhi(u32 a, u32 b) { return u64(a) * b >> 32; }
#define __expf expf
#define __logf logf

// These two are never fused into a multiply-add.
inline float __fmul_rn(float a, float b) { return __builtin_assoc_barrier(a * b); }
inline float __fadd_rn(float a, float b) { return __builtin_assoc_barrier(a) + __builtin_assoc_barrier(b); }

namespace instruction {

inline bool has_sm80() { return standin::running.capability >= 80; }

inline void need_sm80() {
    if (!has_sm80()) standin::trap("an instruction that needs compute capability 8.0");
}

inline float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 float_bits(float value) { return __builtin_bit_cast(u32, value); }

inline float widen(u16 bits) {
    return HALF_IS_BF16 ? float_from_bits(u32(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}

inline u16 narrow(float value) {
    if (value != value) return 0x7fff;
    if (!HALF_IS_BF16) return __builtin_bit_cast(u16, _Float16(value));
    u32 bits = float_bits(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 narrow_pair(float low, float high) { return need_sm80(), narrow(low) | u32(narrow(high)) << 16; }

inline u32 fma_pair(u32 a, u32 b, u32 c) {
    const auto one = [&](int shift) { return narrow(fmaf(widen(a >> shift), widen(b >> shift), widen(c >> shift))); };
    return one(0) | u32(one(16)) << 16;
}

inline u32 mask_and_set(u32 value, u32 mask, u32 set) { return (value & mask) | set; }
inline Vec16 load16_once(const void* address) { return *static_cast<const Vec16*>(address); }

inline float exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline int leading_zeros(u32 x) { return x ? __builtin_clz(x) : 32; }
inline int leading_zeros(u64 x) { return x ? __builtin_clzll(x) : 64; }
inline int count_ones(u32 x) { return __builtin_popcount(x); }

// No fiber is interrupted, so every update is atomic.
template <class T> T atomic_exchange(T* target, T value) {
    T before = *target;
    *target = value;
    return before;
}

template <class T> T atomic_add(T* target, T value) { return atomic_exchange<T>(target, *target + value); }
template <class T> T atomic_max(T* target, T value) { return atomic_exchange<T>(target, max(*target, value)); }
template <class T> T atomic_min(T* target, T value) { return atomic_exchange<T>(target, min(*target, value)); }
template <class T> T atomic_or(T* target, T value) { return atomic_exchange<T>(target, *target | value); }

inline u8* shared_memory() { return standin::running.shared; }
inline void sync_block() { standin::join_block(); }

inline void cp_async(void* shared, const void* global, u32 source_bytes) {
    need_sm80();
    standin::start_copy(shared, source_bytes ? global : nullptr);
}

inline void cp_async_commit() { need_sm80(), standin::commit_copies(); }
template <int PENDING> void cp_async_wait() { need_sm80(), standin::land_copies(PENDING); }

// Each warp instruction is a struct of one lane's operands, with a function that runs it over all 32.
template <class Operands> Operands across_warp(Operands mine) {
    standin::join_warp([](void* const* lanes) { Operands::run(reinterpret_cast<Operands* const*>(lanes)); }, &mine);
    return mine;
}

struct SyncWarp {
    static void run(SyncWarp* const*) {}
};

struct Shuffle {
    u32 value;
    int source;
    u32 result = 0;

    static void run(Shuffle* const* lanes) {
        for (int lane = 0; lane < WARP; lane++) lanes[lane]->result = lanes[lanes[lane]->source & (WARP - 1)]->value;
    }
};

struct Ballot {
    bool vote;
    u32 result = 0;

    static void run(Ballot* const* lanes) {
        u32 votes = 0;
        for (int lane = 0; lane < WARP; lane++) votes |= u32(lanes[lane]->vote) << lane;
        for (int lane = 0; lane < WARP; lane++) lanes[lane]->result = votes;
    }
};

template <bool TRANSPOSED> struct LoadMatrices {
    const u16* row;
    u32* out;

    static void run(LoadMatrices* const* lanes) {
        for (int matrix = 0; matrix < 4; matrix++) {
            auto at = [&](int row, int column) -> u32 { return lanes[8 * matrix + row]->row[column]; };
            for (int lane = 0; lane < WARP; lane++) {
                int g = lane / 4, t = lane % 4;
                lanes[lane]->out[matrix] =
                    TRANSPOSED ? at(2 * t, g) | at(2 * t + 1, g) << 16 : at(g, 2 * t) | at(g, 2 * t + 1) << 16;
            }
        }
    }
};

template <int K> struct Mma {
    float* c;
    u32 a[K / 4], b[K / 8];

    static void run(Mma* const* lanes) {
        using Row = float __attribute__((vector_size(32)));
        float a[16][K];
        Row b[K], product[16] = {};
        for (int lane = 0; lane < WARP; lane++) {
            int g = lane / 4, t = lane % 4;
            for (int i = 0; i < K / 2; i++) {
                a[g + i / 2 % 2 * 8][i / 4 * 8 + 2 * t + i % 2] = widen(lanes[lane]->a[i / 2] >> i % 2 * 16);
            }
            for (int i = 0; i < K / 4; i++) {
                b[i / 2 * 8 + 2 * t + i % 2][g] = widen(lanes[lane]->b[i / 2] >> i % 2 * 16);
            }
        }
        for (int k = 0; k < K; k++) {
            for (int row = 0; row < 16; row++) product[row] += a[row][k] * b[k];
        }
        for (int lane = 0; lane < WARP; lane++) {
            for (int i = 0; i < 4; i++) lanes[lane]->c[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
        }
    }
};

inline int own_lane() { return threadIdx.x % WARP; }
inline void sync_warp() { across_warp(SyncWarp{}); }
inline u32 warp_ballot(bool vote) { return across_warp(Ballot{vote}).result; }
inline u32 shuffle(u32 value, int lane) { return across_warp(Shuffle{value, lane}).result; }
inline u32 shuffle_xor(u32 value, int mask) { return shuffle(value, own_lane() ^ mask); }
inline u32 shuffle_up(u32 value, int by) { return shuffle(value, own_lane() < by ? own_lane() : own_lane() - by); }

inline void ldmatrix(u32 (&out)[4], const void* row) {
    standin::check_shared_row(row, "ldmatrix");
    across_warp(LoadMatrices<false>{static_cast<const u16*>(row), out});
}

inline void ldmatrix_trans(u32 (&out)[4], const void* row) {
    standin::check_shared_row(row, "ldmatrix");
    across_warp(LoadMatrices<true>{static_cast<const u16*>(row), out});
}

inline void mma_m16n8k8(float (&c)[4], u32 a0, u32 a1, u32 b) { across_warp(Mma<8>{c, {a0, a1}, {b}}); }

inline void mma_m16n8k16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    need_sm80();
    across_warp(Mma<16>{c, {a[0], a[1], a[2], a[3]}, {b0, b1}});
}

}  // namespace instruction
