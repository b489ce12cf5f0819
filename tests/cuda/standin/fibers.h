// What a kernel built by g++ needs from the stand-in. Kernels see this file, so it includes nothing.
#pragma once

namespace standin {

struct Index {
    unsigned x, y, z;
};

struct Kernel {
    const char* name;
    bool is_bf16;
    unsigned threads;
    unsigned parameter_bytes;
    void (*run)(const void* parameters);
    // What the host leaves between fields could otherwise pass for an address.
    void (*clear_padding)(void* parameters) = nullptr;
};

// A later kernel replaces an earlier one of the same name and type.
bool register_kernel(const Kernel& kernel);

struct Launch {
    const Kernel* kernel;
    Index grid;
    unsigned shared_bytes;
    int capability;
    // Lanes, warps and blocks run last to first.
    bool reversed;
};

// Runs every block, and returns a CUresult.
int run_grid(const Launch& launch, const void* parameters);

// The thread that is running now. One kernel runs at a time in a process.
struct Running {
    Index thread, block, block_size, grid_size;
    int capability;
    unsigned char* shared;
    unsigned shared_bytes;
};
extern Running running;

// Parks this lane. Once all 32 have come, `instruction` runs once over the operands that each gave.
using WarpInstruction = void (*)(void* const* operands);
void join_warp(WarpInstruction instruction, void* operands);
void join_block();

// `source` is null for zeros.
void start_copy(void* target, const void* source);
void commit_copies();
void land_copies(unsigned groups_left_pending);

void check_shared_row(const void* row, const char* instruction);
[[noreturn]] void trap(const char* cause);

}  // namespace standin
