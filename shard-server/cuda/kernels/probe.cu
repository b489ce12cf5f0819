// Runs each primitive once, so that `selftest` can tell a fault in the inline PTX from a fault in a kernel.
#include "params.cuh"

struct ProbeShared {
    half_t matrix[16][16];
    u32 sum, bits;
};

// One warp. The order of the probes is that of the table in selftest/primitives.rs.
KERNEL(probe_primitives, WARP, ProbeParams) {
    ProbeShared& shared = *shared_memory<ProbeShared>();
    const int lane = lane_index();
    u32* out = p.out + 4 * lane;
    const auto report = [&](u32 a, u32 b, u32 c, u32 d) {
        store16(out, {{a, b, c, d}});
        out += 4 * WARP;
    };

    const float x = p.numbers[lane];
    const Float2 pair = unpack_pair(pack_pair(x, -2 * x));
    report(float_bits(to_float(to_half(x))), float_bits(pair.x), float_bits(pair.y), 0);
    float sine, cosine;
    sincosf(x * 4096, &sine, &cosine);
    report(float_bits(fast_exp2(x)), float_bits(fast_rsqrt(fabsf(x))), float_bits(sine), float_bits(cosine));

    const u32 tag = 100 + lane;
    const u32 fixed = shuffle(tag, 5), crossed = shuffle_xor(tag, 9), raised = shuffle_up(tag, 3);
    report(fixed, crossed, raised, warp_ballot(lane % 3 == 0));

    if (lane == 0) shared.sum = shared.bits = 0;
    sync_block();
    atomic_add(&shared.sum, tag);
    atomic_or(&shared.bits, 1u << lane / 2);
    sync_block();
    report(shared.sum, shared.bits, 0, 0);

    half_t* flat = &shared.matrix[0][0];
    copy_async(flat + 8 * lane, p.matrix + 8 * lane);
    copy_commit();
    copy_wait<0>();
    sync_block();
    const Vec16 copied = load16(flat + 8 * (WARP - 1 - lane));
    report(copied.words[0], copied.words[1], copied.words[2], copied.words[3]);

    u32 a[4], b[4];
    load_matrices(a, &shared.matrix[lane % 16][lane / 16 * 8]);
    report(a[0], a[1], a[2], a[3]);
    load_matrices_transposed(b, &shared.matrix[lane % 16][lane / 16 * 8]);
    report(b[0], b[1], b[2], b[3]);

    // The matrix times its own first eight columns, plus one.
    float c[4] = {1, 1, 1, 1};
    mma(c, a, b[0], b[1]);
    report(float_bits(c[0]), float_bits(c[1]), float_bits(c[2]), float_bits(c[3]));
}
