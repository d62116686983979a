// The threads of one block, as fibers, and the barriers of its warps. A fiber runs until it has to wait.
#pragma once
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>

#include "runtime.h"

namespace emulator {

constexpr int MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 256 << 10, PAGE_BYTES = 64 << 10;

struct Thread {
    jmp_buf resume, home;
    bool has_stack, exited;
    const u32* watched;  // The thread sleeps while *watched == asleep_at.
    u32 asleep_at;
    const char* waiting_at;
    int barrier;  // The number or address of what it waits at, or -1.
};

// Results alternate between two buffers, because a lane can be one meeting ahead of the slowest but never two.
struct Warp {
    u32 live, arrived, meetings, claimed, barrier_round;
    u32 present[2];
    u64 values[2][32];
    const char* operation;
};

struct NamedBarrier { u32 round; int arrived, expected; };  // In threads; 0 expected means every live warp.

uint3 thread_index, block_index, block_size, grid_size;
static Thread threads[MAX_THREADS];
static Warp warps[MAX_THREADS / 32];
static NamedBarrier named_barriers[16];
static int current = -1, live_warps;
static jmp_buf scheduler;
static void (*thread_body)();

int lane() { return current % 32; }

static void sleep_while(const u32& word, u32 value, const char* what, int barrier = -1) {
    if (word != value) return;
    Thread& thread = threads[current];
    thread.watched = &word, thread.asleep_at = value, thread.waiting_at = what, thread.barrier = barrier;
    if (!_setjmp(thread.resume)) _longjmp(scheduler, 1);
}

static void release_if_full(Warp& warp) {
    if (!warp.arrived || warp.arrived != warp.live) return;
    warp.present[warp.meetings++ % 2] = warp.live;
    warp.arrived = 0;
}

static void release_if_full(NamedBarrier& barrier) {
    if (!barrier.arrived || barrier.arrived != (barrier.expected ? barrier.expected : 32 * live_warps)) return;
    barrier.arrived = 0;
    ++barrier.round;
}

// Waits for the warp's live lanes. True in the first lane to go on, which does whatever the warp does once.
static bool meet(const char* operation) {
    Warp& warp = warps[current / 32];
    if (warp.arrived && warp.operation != operation && strcmp(warp.operation, operation))
        fail("lanes of one warp diverged between %s and %s", warp.operation, operation);
    u32 meeting = warp.meetings;
    warp.operation = operation;
    warp.arrived |= 1u << lane();
    release_if_full(warp);
    sleep_while(warp.meetings, meeting, operation);
    if (warp.claimed == warp.meetings) return false;
    warp.claimed = warp.meetings;
    return true;
}

const u64* exchange(const char* operation, u32 mask, u64 value) {
    if (mask != ~0u) fail("%s has mask %#x, but only the full mask is emulated", operation, mask);
    Warp& warp = warps[current / 32];
    u64* values = warp.values[warp.meetings % 2];
    values[lane()] = value;
    meet(operation);
    return values;
}

// The lanes that took part in the latest meeting.
u32 live_lanes() { return warps[current / 32].present[(warps[current / 32].meetings - 1) % 2]; }

static void join_barrier(int id, int expected, bool wait, const char* operation) {
    Warp& warp = warps[current / 32];
    NamedBarrier& barrier = named_barriers[id];
    if (meet(operation)) {
        if (barrier.arrived && barrier.expected != expected) fail("barrier %d is used with two thread counts", id);
        warp.barrier_round = barrier.round;
        barrier.expected = expected;
        barrier.arrived += 32;
        release_if_full(barrier);
    }
    if (wait) sleep_while(barrier.round, warp.barrier_round, operation, id);
}

void sync_block() { join_barrier(0, 0, true, "__syncthreads"); }

void named_barrier(int id, int count, bool wait) {
    if (id < 0 || id > 15 || count <= 0 || count % 32) fail("there is no barrier %d of %d threads", id, count);
    join_barrier(id, count, wait, wait ? "sync_threads" : "arrive_threads");
}

static void leave_block() {
    Warp& warp = warps[current / 32];
    threads[current].exited = true;
    warp.live &= ~(1u << lane());
    release_if_full(warp);
    if (warp.live) return;
    --live_warps;
    release_if_full(named_barriers[0]);
}

static void fiber() {
    if (_setjmp(threads[current].home)) {
        thread_body();
        leave_block();
    }
    _longjmp(scheduler, 1);
}

// Only this needs ucontext, whose switches cost a system call each. Afterwards a fiber restarts from its `home`.
static void create_fiber(Thread& thread) {
    char* memory = (char*)mmap(nullptr, PAGE_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory + PAGE_BYTES, STACK_BYTES, PROT_READ | PROT_WRITE))
        fail("out of memory");
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = memory + PAGE_BYTES;
    context.uc_stack.ss_size = STACK_BYTES - current % 128 * 448;  // Staggered across the cache's sets.
    context.uc_link = nullptr;
    makecontext(&context, fiber, 0);
    thread.has_stack = true;
    if (!_setjmp(scheduler)) setcontext(&context);
}

static void start_threads() {
    int count = block_size.x;
    live_warps = (count + 31) / 32;
    memset(warps, 0, live_warps * sizeof(Warp));
    memset(named_barriers, 0, sizeof named_barriers);
    for (current = 0; current < count; ++current) {
        Thread& thread = threads[current];
        if (!thread.has_stack) create_fiber(thread);
        memcpy(thread.resume, thread.home, sizeof(jmp_buf));
        thread.exited = false, thread.watched = nullptr;
        warps[current / 32].live |= 1u << lane();
    }
}

static bool runnable(const Thread& thread) {
    return !thread.exited && (!thread.watched || *thread.watched != thread.asleep_at);
}

static void run_thread(int index) {
    thread_index.x = current = index;
    threads[index].watched = nullptr;
    if (!_setjmp(scheduler)) _longjmp(threads[index].resume, 1);
}

// Takes each warp in turn as far as it can go, so that a missing barrier shows. False if nothing could run.
static bool run_warps(bool backwards) {
    int count = (block_size.x + 31) / 32;
    bool any = false;
    for (int i = 0; i < count; ++i) {
        int warp = backwards ? count - 1 - i : i;
        for (bool moved = true; moved && warps[warp].live;) {
            moved = false;
            for (int j = 0; j < 32; ++j) {
                int index = 32 * warp + (backwards ? 31 - j : j);
                if (index < (int)block_size.x && runnable(threads[index])) run_thread(index), any = moved = true;
            }
        }
    }
    return any;
}

}  // namespace emulator
