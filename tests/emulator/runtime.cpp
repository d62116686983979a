// Runs a grid, one block after another, and turns every failure, faults and endless loops included, into a message.
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>

#include "tensor_cores.h"

extern "C" void* __tls_get_addr(size_t* module_and_offset);

namespace emulator {

constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGVTALRM};
constexpr int MAX_CPU_SECONDS = 120;

bool waited_for_inputs;
static char message[2048];
static sigjmp_buf failure;
static pthread_t launcher;
static struct sigaction old_actions[NSIG];
static void (*entry)(void**);
static void** arguments;

void fail(const char* format, ...) {
    va_list values;
    va_start(values, format);
    int length = std::min(vsnprintf(message, 1900, format, values), 1899);
    va_end(values);
    if (current >= 0)
        snprintf(message + length, 128, " (block %u, %u, %u; thread %d)",
                 block_index.x, block_index.y, block_index.z, current);
    siglongjmp(failure, 1);
}

static void report_deadlock() {
    char text[1500] = "";
    const Thread* last = nullptr;
    for (int i = 0, length = 0; i < (int)block_size.x && length < 1400; ++i) {
        const Thread& thread = threads[i];
        if (thread.exited || (last && last->waiting_at == thread.waiting_at && last->barrier == thread.barrier))
            continue;
        length += sprintf(text + length, "; from thread %d, at %s", i, thread.waiting_at);
        if (thread.barrier > 0) length += sprintf(text + length, " %d", thread.barrier);
        last = &thread;
    }
    current = -1;
    fail("deadlock in block %u, %u, %u%s", block_index.x, block_index.y, block_index.z, text);
}

static void run_block(bool backwards) {
    start_threads(), start_shared(), start_tensor_cores();
    while (live_warps)
        if (!run_warps(backwards) && !land_awaited_copies()) report_deadlock();
    current = 0;
    finish_shared(), finish_tensor_cores();
}

// The thread-local segment of the library that holds `entry`.
static int find_static_shared(dl_phdr_info* library, size_t, void* found) {
    Dl_info kernel;
    if (!dladdr((void*)entry, &kernel) || library->dlpi_addr != (size_t)kernel.dli_fbase) return 0;
    size_t segment[] = {library->dlpi_tls_modid, 0};
    for (int i = 0; i < library->dlpi_phnum; ++i)
        if (library->dlpi_phdr[i].p_type == PT_TLS)
            *(Region*)found = {(u8*)__tls_get_addr(segment), 0, (u32)library->dlpi_phdr[i].p_memsz};
    return 1;
}

static void run_grid(u32 shared_bytes) {
    Region statics = {};
    dl_iterate_phdr(find_static_shared, &statics);
    current = -1;
    place_shared(statics.data, statics.bytes, shared_bytes);
    waited_for_inputs = false;
    thread_body = [] { entry(arguments); };
    // Every other block runs its threads backwards, so that a race shows whichever way it points.
    for (block_index.z = 0; block_index.z < grid_size.z; ++block_index.z)
        for (block_index.y = 0; block_index.y < grid_size.y; ++block_index.y)
            for (block_index.x = 0; block_index.x < grid_size.x; ++block_index.x)
                run_block((block_index.x + block_index.y + block_index.z) % 2);
    current = -1;
    if (!waited_for_inputs) fail("no thread called wait_for_inputs");
}

static void on_signal(int number, siginfo_t* info, void*) {
    if (!pthread_equal(pthread_self(), launcher)) return (void)sigaction(number, &old_actions[number], nullptr);
    if (number == SIGVTALRM) fail("still running after %d seconds", MAX_CPU_SECONDS);
    u64 offset = (u8*)info->si_addr - dynamic_region.data;
    if (offset < 1 << 20)
        fail("byte %llu is outside the %u bytes of dynamic shared memory", offset, dynamic_region.bytes);
    fail("%s at address %p", strsignal(number), info->si_addr);
}

// Routes this thread's faults, and a limit on its time, to `fail` for as long as it lives.
struct Traps {
    stack_t old_stack;
    timer_t timer;
    bool timed;

    Traps() {
        static char memory[1 << 17];
        stack_t stack = {memory, 0, sizeof memory};
        sigaltstack(&stack, &old_stack);
        launcher = pthread_self();
        struct sigaction action = {};
        action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO | SA_ONSTACK;
        for (int number : SIGNALS) sigaction(number, &action, &old_actions[number]);
        sigevent event = {};
        event.sigev_notify = SIGEV_THREAD_ID, event.sigev_signo = SIGVTALRM, event._sigev_un._tid = gettid();
        itimerspec limit = {{}, {MAX_CPU_SECONDS, 0}};
        timed = !timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer);
        if (timed) timer_settime(timer, 0, &limit, nullptr);
    }

    ~Traps() {
        if (timed) timer_delete(timer);
        for (int number : SIGNALS) sigaction(number, &old_actions[number], nullptr);
        sigaltstack(&old_stack, nullptr);
    }
};

// Returns null, or what went wrong.
extern "C" const char* emulator_launch(void (*kernel)(void**), void** values, u32 x, u32 y, u32 z,
                                       u32 count, u32 shared) {
    entry = kernel, arguments = values, grid_size = {x, y, z}, block_size = {count, 1, 1};
    Traps traps;
    if (sigsetjmp(failure, 1)) return message;
    run_grid(shared);
    return nullptr;
}

// Kernels are built with the compiler's checks of alignment and array bounds, which report here.
struct Location { const char* file; u32 line, column; };

extern "C" void __ubsan_handle_type_mismatch_v1(Location* at, void* pointer) {
    fail("%s:%u: misaligned access at %p", at->file, at->line, pointer);
}

extern "C" void __ubsan_handle_out_of_bounds(Location* at, size_t index) {
    fail("%s:%u: index %d is outside its array", at->file, at->line, (int)index);
}

}  // namespace emulator
