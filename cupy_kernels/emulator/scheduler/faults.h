// Ending a launch early, with a record of where. The fibres are abandoned; they own nothing.
#pragma once

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#include "state.h"

static sigjmp_buf launch_end;

[[noreturn]] static void abandon(Outcome why) {
  outcome = why;
  siglongjmp(launch_end, 1);
}

// Follows the frame pointers, which kernels and scheduler are both compiled to keep.
static void record(Backtrace* trace, const Thread* thread, void* frame) {
  const Region stack{uintptr_t(thread->stack), STACK_BYTES};
  trace->thread = thread->index;
  while (trace->depth < MAX_FRAMES && stack.holds(uintptr_t(frame), 2 * sizeof(void*))) {
    void** link = static_cast<void**>(frame);
    trace->frames[trace->depth++] = uintptr_t(link[1]) - 1;
    frame = link[0];
  }
}

[[noreturn]] __attribute__((format(printf, 1, 2), noinline))
static void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(fault->message, sizeof fault->message, format, arguments);
  va_end(arguments);
  if (current) record(&fault->culprit, current, __builtin_frame_address(0));
  abandon(faulted);
}

static void blame_address(uintptr_t address) {
  fault->has_address = true;
  fault->address = address;
}

EXPORT void __ck_fail(const char* message) { fail("%s", message); }

EXPORT void __ubsan_handle_missing_return(void*) {
  fail("a function ended without returning its value");
}

EXPORT void __ck_inline_ptx(const char* text) {
  // An empty statement only holds back the optimiser.
  if (strncmp(text, "\"\"", 2) == 0 && text[2 + strspn(text + 2, " ")] != '"') return;
  fail("the emulator does not support inline PTX; put plain C++ under #ifdef CK_EMULATOR "
       "in place of asm(%.200s)", text);
}

// Signals catch what no check does: a division by zero, a wrecked stack, Ctrl-C in an endless loop.

constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGINT};
static struct sigaction previous_action[NSIG];
static stack_t previous_signal_stack;
static pthread_t launching_thread;
static volatile sig_atomic_t interrupt_pending, has_retry_timer;
static timer_t retry_timer;

static void interrupt_again_soon() {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGINT;
  if (!has_retry_timer) has_retry_timer = timer_create(CLOCK_MONOTONIC, &event, &retry_timer) == 0;
  const itimerspec once{{0, 0}, {0, 200'000}};
  if (has_retry_timer) timer_settime(retry_timer, 0, &once, nullptr);
}

static void read_registers(void* context, uintptr_t* instruction, void** frame) {
  [[maybe_unused]] const mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
#if defined(__x86_64__)
  *instruction = machine.gregs[REG_RIP];
  *frame = reinterpret_cast<void*>(machine.gregs[REG_RBP]);
#elif defined(__aarch64__)
  *instruction = machine.pc;
  *frame = reinterpret_cast<void*>(machine.regs[29]);
#else
  *instruction = 0;
  *frame = nullptr;
#endif
}

static void on_signal(int signal, siginfo_t*, void* context) {
  const bool is_launcher = pthread_equal(pthread_self(), launching_thread);
  const bool in_kernel = is_launcher && current;
  uintptr_t instruction;
  void* frame;
  read_registers(context, &instruction, &frame);
  if (signal == SIGINT && !is_launcher) {
    pthread_kill(launching_thread, SIGINT);  // any thread of the process may be handed it
  } else if (signal == SIGINT) {
    // Elsewhere the C library may hold a lock, so the scheduler stops at its next turn. A loop
    // that touches no global or shared memory never gives it one, and must be caught in its code.
    if (in_kernel && launch.code.holds(instruction, 1)) abandon(interrupted);
    interrupt_pending = true;
    if (in_kernel) interrupt_again_soon();
  } else if (in_kernel) {
    strcpy(fault->message,
           signal == SIGFPE   ? "integer division by zero"
           : signal == SIGILL ? "the kernel reached code that is marked as unreachable"
                              : "the kernel crashed: look for a local array that is too large "
                                "or overrun through a pointer, or for endless recursion");
    fault->culprit.frames[fault->culprit.depth++] = instruction;
    record(&fault->culprit, current, frame);
    abandon(faulted);
  } else {
    // Not ours: the instruction runs again, and faults into its owner's handler.
    sigaction(signal, &previous_action[signal], nullptr);
  }
}

static void catch_signals(bool interruptible) {
  static char memory[1 << 17];
  const stack_t stack{memory, 0, sizeof memory};
  sigaltstack(&stack, &previous_signal_stack);
  launching_thread = pthread_self();
  interrupt_pending = false;
  struct sigaction action {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  for (int signal : SIGNALS) {
    if (signal != SIGINT || interruptible) sigaction(signal, &action, &previous_action[signal]);
  }
}

static void release_signals(bool interruptible) {
  if (has_retry_timer) timer_delete(retry_timer);
  has_retry_timer = false;
  for (int signal : SIGNALS) {
    if (signal != SIGINT || interruptible) sigaction(signal, &previous_action[signal], nullptr);
  }
  sigaltstack(&previous_signal_stack, nullptr);
}
