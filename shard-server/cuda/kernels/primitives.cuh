// Everything that kernels need from the hardware, and all of their inline PTX.
//
// NVRTC has no standard headers, so this file includes none. It has two layers. `instruction` holds one function for
// each machine instruction, and is replaced by a twin where the kernels run on a CPU. The primitives below it are
// shared by both, and hide the difference between compute capability 7.5 and later ones.
//
// HALF_IS_BF16 is 1 for bfloat16 and 0 for float16.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

constexpr int WARP = 32;

// A weight or an activation in memory. Arithmetic is done in float.
struct half_t {
    u16 bits;
};

// The unit of a 16-byte load or store: eight halves, as four pairs with the lower address in the lower bits.
struct alignas(16) Vec16 {
    u32 words[4];
};

struct alignas(16) Float4 {
    float values[4];
};

struct alignas(8) Float2 {
    float x, y;
};

#ifdef CPU_TWIN
#include CPU_TWIN
#else

#define DEVICE __device__ __forceinline__

// Opens a kernel that is launched with exactly `threads` threads and reads its arguments from `p`.
#define KERNEL(name, threads, Params) \
    extern "C" __global__ void __launch_bounds__(threads) name(const __grid_constant__ Params p)

// The same, with few enough registers that `blocks` blocks fit on one multiprocessor.
#define KERNEL_RESIDENT(name, threads, blocks, Params) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Params p)

// Lets a reader of the compiled module tell which type it was built for.
#if HALF_IS_BF16
#define HALF_PTX "bf16"
extern "C" __global__ void built_for_bf16() {}
#else
#define HALF_PTX "f16"
extern "C" __global__ void built_for_f16() {}
#endif

#if HALF_IS_BF16 && __CUDA_ARCH__ < 800
#error "bfloat16 needs compute capability 8.0"
#endif

namespace instruction {

DEVICE constexpr bool has_sm80() { return __CUDA_ARCH__ >= 800; }

DEVICE float widen(u16 bits) {
#if HALF_IS_BF16
    return __uint_as_float(u32(bits) << 16);
#else
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#endif
}

DEVICE u16 narrow(float value) {
    u16 bits;
    asm("cvt.rn." HALF_PTX ".f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE float exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE float rsqrt(float x) { return rsqrtf(x); }
DEVICE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 float_bits(float value) { return __float_as_uint(value); }
DEVICE int leading_zeros(u32 x) { return __clz(x); }
DEVICE int leading_zeros(u64 x) { return __clzll(x); }
DEVICE int count_ones(u32 x) { return __popc(x); }

DEVICE u32 shuffle(u32 value, int lane) { return __shfl_sync(0xffffffff, value, lane); }
DEVICE u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(0xffffffff, value, mask); }
DEVICE u32 shuffle_up(u32 value, int distance) { return __shfl_up_sync(0xffffffff, value, distance); }
DEVICE u32 warp_ballot(bool vote) { return __ballot_sync(0xffffffff, vote); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }

template <class T> DEVICE T atomic_add(T* target, T value) { return atomicAdd(target, value); }
template <class T> DEVICE T atomic_max(T* target, T value) { return atomicMax(target, value); }
template <class T> DEVICE T atomic_min(T* target, T value) { return atomicMin(target, value); }
template <class T> DEVICE T atomic_or(T* target, T value) { return atomicOr(target, value); }
template <class T> DEVICE T atomic_exchange(T* target, T value) { return atomicExch(target, value); }

DEVICE Vec16 load16_once(const void* address) {
    Vec16 value;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.words[0]), "=r"(value.words[1]), "=r"(value.words[2]), "=r"(value.words[3])
                 : "l"(__cvta_generic_to_global(address)));
    return value;
}

// One instruction, where the compiler would make two for two constants.
DEVICE u32 mask_and_set(u32 value, u32 mask, u32 set) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(set));
    return result;
}

DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn." HALF_PTX "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

DEVICE u8* shared_memory() {
    extern __shared__ __align__(128) u8 dynamic_shared_memory[];
    return dynamic_shared_memory;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE void ldmatrix(u32 (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void ldmatrix_trans(u32 (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void mma_m16n8k8(float (&c)[4], u32 a0, u32 a1, u32 b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." HALF_PTX "." HALF_PTX ".f32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a0), "r"(a1), "r"(b));
}

#if __CUDA_ARCH__ >= 800
DEVICE void mma_m16n8k16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF_PTX "." HALF_PTX ".f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The first source operand goes to the upper half.
DEVICE u32 narrow_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn." HALF_PTX "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE void cp_async(void* shared, const void* global, u32 source_bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(source_bytes)
                 : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#else
// Named by branches that 7.5 never takes.
DEVICE void mma_m16n8k16(float (&)[4], const u32 (&)[4], u32, u32) { __trap(); }
DEVICE u32 narrow_pair(float, float) { return __trap(), 0; }
DEVICE void cp_async(void*, const void*, u32) { __trap(); }
DEVICE void cp_async_commit() { __trap(); }
template <int PENDING> DEVICE void cp_async_wait() { __trap(); }
#endif

}  // namespace instruction
#endif

// Numbers. The accurate `logf`, `log1pf`, `expf`, `sincosf`, `fmaxf`, `min` and the like are built into the compiler.

using instruction::count_ones;
using instruction::float_bits;
using instruction::float_from_bits;
using instruction::leading_zeros;
// (value & mask) | set
using instruction::mask_and_set;
// a * b + c, for each of two halves.
using instruction::fma_pair;

DEVICE float infinity() { return float_from_bits(0x7f800000); }
// Within 2 units in the last place. Results below the normal range are zero.
DEVICE float fast_exp2(float x) { return instruction::exp2(x); }
DEVICE float fast_rsqrt(float x) { return instruction::rsqrt(x); }

DEVICE float to_float(half_t value) { return instruction::widen(value.bits); }
DEVICE half_t to_half(float value) { return {instruction::narrow(value)}; }
DEVICE Float2 unpack_pair(u32 pair) { return {instruction::widen(u16(pair)), instruction::widen(u16(pair >> 16))}; }

DEVICE u32 pack_pair(float low, float high) {
    if (instruction::has_sm80()) return instruction::narrow_pair(low, high);
    return u32(instruction::narrow(low)) | u32(instruction::narrow(high)) << 16;
}

// Memory. Addresses of 16-byte accesses must be multiples of 16.

DEVICE Vec16 load16(const void* address) { return *static_cast<const Vec16*>(address); }
DEVICE void store16(void* address, Vec16 value) { *static_cast<Vec16*>(address) = value; }

// For constant data that this multiprocessor will not read again.
using instruction::load16_once;

// The block's shared memory, whose size the launch gives. Kernels declare no static shared memory.
template <class T> DEVICE T* shared_memory() { return reinterpret_cast<T*>(instruction::shared_memory()); }

// For 32-bit and 64-bit integers in shared or global memory. Each returns the value before.
using instruction::atomic_add;
using instruction::atomic_exchange;
using instruction::atomic_max;
using instruction::atomic_min;
using instruction::atomic_or;

// Starts a copy of 16 bytes, or of 16 zeros without reading `global` when not `present`. The target may change at any
// time from now until a `copy_wait` covers it, and other threads may read it after a barrier that follows that wait.
DEVICE void copy_async(void* shared, const void* global, bool present = true) {
    if (instruction::has_sm80()) {
        instruction::cp_async(shared, global, present ? 16 : 0);
    } else {
        store16(shared, present ? load16(global) : Vec16{});
    }
}

// Closes a group of this thread's copies.
DEVICE void copy_commit() {
    if (instruction::has_sm80()) instruction::cp_async_commit();
}

// Waits until all but the newest PENDING of this thread's groups have landed.
template <int PENDING> DEVICE void copy_wait() {
    if (instruction::has_sm80()) instruction::cp_async_wait<PENDING>();
}

// Warps and blocks. All 32 lanes must reach a warp's primitive together.

using instruction::shuffle;
using instruction::shuffle_up;
using instruction::shuffle_xor;
using instruction::sync_block;
using instruction::sync_warp;
using instruction::warp_ballot;

DEVICE int lane_index() { return threadIdx.x % WARP; }
DEVICE int warp_index() { return threadIdx.x / WARP; }

DEVICE i32 shuffle(i32 value, int lane) { return i32(shuffle(u32(value), lane)); }
DEVICE float shuffle(float value, int lane) { return float_from_bits(shuffle(float_bits(value), lane)); }
DEVICE u64 shuffle(u64 value, int lane) {
    u64 high = shuffle(u32(value >> 32), lane);
    return high << 32 | shuffle(u32(value), lane);
}

DEVICE i32 shuffle_xor(i32 value, int mask) { return i32(shuffle_xor(u32(value), mask)); }
DEVICE float shuffle_xor(float value, int mask) { return float_from_bits(shuffle_xor(float_bits(value), mask)); }
DEVICE u64 shuffle_xor(u64 value, int mask) {
    u64 high = shuffle_xor(u32(value >> 32), mask);
    return high << 32 | shuffle_xor(u32(value), mask);
}

// Lanes below `distance` keep their own value.
DEVICE i32 shuffle_up(i32 value, int distance) { return i32(shuffle_up(u32(value), distance)); }
DEVICE float shuffle_up(float value, int distance) { return float_from_bits(shuffle_up(float_bits(value), distance)); }
DEVICE u64 shuffle_up(u64 value, int distance) {
    u64 high = shuffle_up(u32(value >> 32), distance);
    return high << 32 | shuffle_up(u32(value), distance);
}

// Tensor cores. Below, g = lane / 4 and t = lane % 4.

// Loads four 8 x 8 matrices from shared memory. Lane 8m + r gives the address of row r of matrix m, and `out[m]`
// gets that matrix's row g, columns 2t and 2t + 1.
DEVICE void load_matrices(u32 (&out)[4], const void* row) { instruction::ldmatrix(out, row); }

// The same, but `out[m]` gets column g, rows 2t and 2t + 1.
DEVICE void load_matrices_transposed(u32 (&out)[4], const void* row) { instruction::ldmatrix_trans(out, row); }

// C[16 x 8] += A[16 x 16] B[16 x 8], with these elements in each lane:
//
//   a[0] = A[g][2t, 2t + 1]        a[2] = A[g][2t + 8, 2t + 9]        b0 = B[2t, 2t + 1][g]
//   a[1] = A[g + 8][2t, 2t + 1]    a[3] = A[g + 8][2t + 8, 2t + 9]    b1 = B[2t + 8, 2t + 9][g]
//   c[0], c[1] = C[g][2t, 2t + 1]  c[2], c[3] = C[g + 8][2t, 2t + 1]
DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    if (instruction::has_sm80()) {
        instruction::mma_m16n8k16(c, a, b0, b1);
    } else {
        instruction::mma_m16n8k8(c, a[0], a[1], b0);
        instruction::mma_m16n8k8(c, a[2], a[3], b1);
    }
}
