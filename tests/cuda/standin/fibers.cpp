// Runs a kernel's threads as fibers, in the orders most likely to expose a missing barrier.
//
// Blocks run one at a time. Each warp runs alone up to the next barrier, and each lane alone up to the next warp
// instruction, which is the worst skew that a GPU allows.
#include "fibers.h"

#include <setjmp.h>
#include <signal.h>

#include <cstring>
#include <mutex>
#include <vector>

#include "standin.h"

// Saves the registers that a callee must keep, stores this stack in `*from`, and resumes the stack `to`.
extern "C" void standin_switch(void** from, void* to);
asm(R"(
    .pushsection .text
    .globl standin_switch
    .hidden standin_switch
standin_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

namespace standin {

Running running;

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024, SAVED_REGISTERS = 6;
constexpr size_t STACK_BYTES = 64 << 10, MOST_SHARED_BYTES = 256 << 10;

enum class State { Ready, AtWarpInstruction, AtBarrier, Ended };

struct Copy {
    void* target;
    char bytes[16];
    unsigned group;
};

struct Fiber {
    void* stack;
    State state;
    WarpInstruction instruction;
    char* stack_end = nullptr;
    std::vector<Copy> copies;
    unsigned groups;
};

Fiber* const fibers = new Fiber[MOST_THREADS];
void* operands[MOST_THREADS];
void* scheduler_stack;
const Launch* launch;
const void* parameters;

thread_local bool in_kernel;
sigjmp_buf abandon_kernel;
struct sigaction outer_handler;

[[noreturn]] void fail(CUresult code, const char* cause) {
    fault(code, "%s in kernel %s, block (%u, %u, %u), thread %u", cause, launch->kernel->name, running.block.x,
          running.block.y, running.block.z, running.thread.x);
    siglongjmp(abandon_kernel, code);
}

void on_bad_access(int, siginfo_t*, void*) {
    if (in_kernel) fail(CUDA_ERROR_ILLEGAL_ADDRESS, "access out of bounds");
    // Not ours. The access happens again on return, and the program's own handler gets it.
    sigaction(SIGSEGV, &outer_handler, nullptr);
}

void catch_bad_accesses() {
    static std::once_flag once;
    std::call_once(once, [] {
        struct sigaction action = {};
        action.sa_sigaction = on_bad_access;
        action.sa_flags = SA_SIGINFO | SA_ONSTACK;
        sigaction(SIGSEGV, &action, &outer_handler);
    });
    thread_local stack_t signal_stack = {};
    if (!signal_stack.ss_sp) {
        signal_stack = {map_guarded(STACK_BYTES), 0, STACK_BYTES};
        sigaltstack(&signal_stack, nullptr);
    }
}

// The lanes of a warp hand over to one another, and the last to the scheduler.
void park(State state) {
    unsigned thread = running.thread.x, step = launch->reversed ? -1 : 1;
    fibers[thread].state = state;
    for (unsigned next = thread + step; next / WARP == thread / WARP; next += step) {
        if (fibers[next].state != State::Ready) continue;
        running.thread.x = next;
        return standin_switch(&fibers[thread].stack, fibers[next].stack);
    }
    standin_switch(&fibers[thread].stack, scheduler_stack);
}

void thread_main() {
    launch->kernel->run(parameters);
    park(State::Ended);
}

void reset(unsigned thread) {
    Fiber& fiber = fibers[thread];
    // Staggered, or the tops of all the stacks would share a few cache sets.
    if (!fiber.stack_end) fiber.stack_end = map_guarded(STACK_BYTES) + STACK_BYTES - thread % WARP * 128;
    void** top = reinterpret_cast<void**>(fiber.stack_end);
    *--top = nullptr;
    *--top = reinterpret_cast<void*>(thread_main);
    fiber.stack = top - SAVED_REGISTERS;
    fiber.state = State::Ready;
    fiber.copies.clear();
    fiber.groups = 0;
}

unsigned in_order(unsigned index, unsigned count) { return launch->reversed ? count - 1 - index : index; }

// Runs a warp until its lanes are at a barrier or have ended.
void run_warp(unsigned first) {
    Fiber* lanes = fibers + first;
    for (;;) {
        unsigned ready = 0;
        while (ready < WARP && lanes[in_order(ready, WARP)].state != State::Ready) ready++;
        if (ready == WARP) return;
        running.thread.x = first + in_order(ready, WARP);
        standin_switch(&scheduler_stack, fibers[running.thread.x].stack);

        unsigned parked = 0;
        for (unsigned lane = 0; lane < WARP; lane++) parked += lanes[lane].state == State::AtWarpInstruction;
        if (parked == 0) return;
        for (unsigned lane = 0; lane < WARP; lane++) {
            if (lanes[lane].state != State::AtWarpInstruction || lanes[lane].instruction != lanes[0].instruction) {
                running.thread.x = first + lane;
                fail(CUDA_ERROR_LAUNCH_FAILED, "a lane missed its warp's instruction");
            }
            lanes[lane].state = State::Ready;
        }
        lanes[0].instruction(operands + first);
    }
}

void run_block() {
    unsigned threads = launch->kernel->threads, warps = threads / WARP;
    memset(running.shared, POISON, running.shared_bytes);
    for (unsigned thread = 0; thread < threads; thread++) reset(thread);
    for (bool more = true; more;) {
        for (unsigned warp = 0; warp < warps; warp++) run_warp(in_order(warp, warps) * WARP);
        more = false;
        for (unsigned thread = 0; thread < threads; thread++) {
            if (fibers[thread].state != State::AtBarrier) continue;
            fibers[thread].state = State::Ready;
            more = true;
        }
    }
}

void run_blocks() {
    Index grid = launch->grid;
    for (unsigned z = 0; z < grid.z; z++) {
        for (unsigned y = 0; y < grid.y; y++) {
            for (unsigned x = 0; x < grid.x; x++) {
                running.block = {in_order(x, grid.x), in_order(y, grid.y), in_order(z, grid.z)};
                run_block();
            }
        }
    }
}

}  // namespace

int run_grid(const Launch& what, const void* arguments) {
    static std::mutex one_at_a_time;
    static auto shared_end = reinterpret_cast<unsigned char*>(map_guarded(MOST_SHARED_BYTES)) + MOST_SHARED_BYTES;
    std::lock_guard lock(one_at_a_time);
    catch_bad_accesses();
    launch = &what;
    parameters = arguments;
    unsigned char* shared = shared_end - (what.shared_bytes + 15) / 16 * 16;
    running = {{}, {}, {what.kernel->threads, 1, 1}, what.grid, what.capability, shared, what.shared_bytes};
    in_kernel = true;
    int status = sigsetjmp(abandon_kernel, true);
    if (status == CUDA_SUCCESS) run_blocks();
    in_kernel = false;
    return status;
}

void join_warp(WarpInstruction instruction, void* mine) {
    fibers[running.thread.x].instruction = instruction;
    operands[running.thread.x] = mine;
    park(State::AtWarpInstruction);
}

void join_block() { park(State::AtBarrier); }

void check_shared_row(const void* row, const char* instruction) {
    size_t offset = static_cast<const unsigned char*>(row) - running.shared;
    if (offset >= running.shared_bytes || offset + 16 > running.shared_bytes) {
        fail(CUDA_ERROR_ILLEGAL_ADDRESS, (std::string(instruction) + " outside shared memory").c_str());
    }
    if (offset % 16) fail(CUDA_ERROR_MISALIGNED_ADDRESS, (std::string("misaligned ") + instruction).c_str());
}

// The target is spoilt at the earliest moment that a GPU could write it, and filled at the latest.
void start_copy(void* target, const void* source) {
    check_shared_row(target, "cp.async");
    if (uintptr_t(source) % 16) fail(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned source of cp.async");
    Fiber& fiber = fibers[running.thread.x];
    Copy& copy = fiber.copies.emplace_back(Copy{target, {}, fiber.groups});
    if (source) memcpy(copy.bytes, source, sizeof copy.bytes);
    memset(target, POISON, sizeof copy.bytes);
}

void commit_copies() { fibers[running.thread.x].groups++; }

void land_copies(unsigned groups_left_pending) {
    Fiber& fiber = fibers[running.thread.x];
    auto copy = fiber.copies.begin();
    for (; copy != fiber.copies.end() && copy->group + groups_left_pending < fiber.groups; ++copy) {
        memcpy(copy->target, copy->bytes, sizeof copy->bytes);
    }
    fiber.copies.erase(fiber.copies.begin(), copy);
}

void trap(const char* cause) { fail(CUDA_ERROR_LAUNCH_FAILED, cause); }

// Kernels are built with -fsanitize=alignment, which calls this with the place in the source.
struct SourceLine {
    const char* file;
    unsigned line;
};

extern "C" void __ubsan_handle_type_mismatch_v1_abort(const SourceLine* at, uintptr_t) {
    std::string cause = "misaligned access at " + std::string(at->file) + ":" + std::to_string(at->line);
    fail(CUDA_ERROR_MISALIGNED_ADDRESS, cause.c_str());
}

}  // namespace standin
