// Checks the twins of the tensor-core primitives against CuTe, NVIDIA's own statement of which lane holds what.
// Prints a line for each, with the number of elements that differ.
#include <cstdio>
#include <cute/tensor.hpp>

#undef __device__
#undef __forceinline__
#undef __noinline__
#include "primitives.cuh"

namespace {

int differences;

// Small integers, so that every product and sum is exact.
float a_at(int m, int k) { return (m * 7 + k * k * 3 + m * k) % 13 - 6; }
float b_at(int n, int k) { return (n * n * 5 + k * 11 + n * k) % 17 - 8; }
float c_at(int m, int n) { return m * 8 + n; }

enum class Form { Primitive, M16N8K8, MixedUp };

// CuTe's layouts take (lane, value) to a column-major index in A[M, K], B[N, K] or C[M, N].
template <class Operation, Form FORM> void check_mma(const void*) {
    using Traits = cute::MMA_Traits<Operation>;
    constexpr int K = cute::get<2>(typename Traits::Shape_MNK{});
    const int lane = lane_index();
    auto a_value = [&](int i) { return int(typename Traits::ALayout{}(lane, i)); };
    auto b_value = [&](int i) { return int(typename Traits::BLayout{}(lane, i)); };
    auto c_value = [&](int i) { return int(typename Traits::CLayout{}(lane, i)); };
    u32 a[4] = {}, b[2] = {};
    float c[4];
    for (int i = 0; i < K / 2; i++) a[i / 2] |= u32(to_half(a_at(a_value(i) % 16, a_value(i) / 16)).bits) << i % 2 * 16;
    for (int i = 0; i < K / 4; i++) b[i / 2] |= u32(to_half(b_at(b_value(i) % 8, b_value(i) / 8)).bits) << i % 2 * 16;
    for (int i = 0; i < 4; i++) c[i] = c_at(c_value(i) % 16, c_value(i) / 16);

    if (FORM == Form::MixedUp) std::swap(a[1], a[2]);
    FORM == Form::M16N8K8 ? instruction::mma_m16n8k8(c, a[0], a[1], b[0]) : mma(c, a, b[0], b[1]);

    for (int i = 0; i < 4; i++) {
        int m = c_value(i) % 16, n = c_value(i) / 16;
        float expected = c_at(m, n);
        for (int k = 0; k < K; k++) expected += a_at(m, k) * b_at(n, k);
        differences += c[i] != expected;
    }
}

// CuTe's layouts take (lane, bit) to a bit of the four matrices. Each element here holds its own number.
template <class Operation, bool TRANSPOSED> void check_ldmatrix(const void*) {
    using Traits = cute::Copy_Traits<Operation>;
    const int lane = lane_index();
    u16* row = shared_memory<u16>() + 8 * (lane * 5 % WARP);
    for (int i = 0; i < 8; i++) row[i] = typename Traits::SrcLayout{}(lane, 16 * i) / 16;
    sync_warp();
    u32 out[4];
    TRANSPOSED ? load_matrices_transposed(out, row) : load_matrices(out, row);
    for (int i = 0; i < 8; i++) {
        differences += u16(out[i / 2] >> i % 2 * 16) != typename Traits::DstLayout{}(lane, 16 * i) / 16;
    }
}

void report(const char* name, int capability, void (*check)(const void*)) {
    standin::Kernel kernel{name, false, WARP, 0, check};
    differences = 0;
    int status = standin::run_grid({&kernel, {1, 1, 1}, WARP * 16, capability, false}, nullptr);
    printf("%s: %d\n", name, status == 0 ? differences : -1);
}

}  // namespace

int main() {
    using K16 = cute::SM80_16x8x16_F32F16F16F32_TN;
    report("mma", 80, check_mma<K16, Form::Primitive>);
    report("mma, with the layouts of bfloat16", 80, check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN, Form::Primitive>);
    report("mma on 7.5", 75, check_mma<K16, Form::Primitive>);
    report("m16n8k8", 75, check_mma<cute::SM75_16x8x8_F32F16F16F32_TN, Form::M16N8K8>);
    report("ldmatrix", 75, check_ldmatrix<cute::SM75_U32x4_LDSM_N, false>);
    report("ldmatrix.trans", 75, check_ldmatrix<cute::SM75_U16x8_LDSM_T, true>);
    report("mixed-up mma", 80, check_mma<K16, Form::MixedUp>);
    report("mixed-up ldmatrix", 75, check_ldmatrix<cute::SM75_U16x8_LDSM_T, false>);
}
