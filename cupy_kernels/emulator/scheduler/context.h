// Fibres: each CUDA thread has a stack of its own, and all run on the thread that launched them.
#pragma once

#include <stddef.h>

#if defined(__x86_64__) && !defined(CK_PORTABLE_CONTEXT)

// Written out because swapcontext makes a system call each time, for the signal mask.
struct Context {
  void** top;
};

extern "C" void switch_context(Context* from, Context* to);
asm(R"(
  .text
  .hidden switch_context
  .type switch_context, @function
switch_context:
  pushq %rbp
  pushq %rbx
  pushq %r12
  pushq %r13
  pushq %r14
  pushq %r15
  movq %rsp, (%rdi)
  movq (%rsi), %rsp
  popq %r15
  popq %r14
  popq %r13
  popq %r12
  popq %rbx
  popq %rbp
  popq %rax
  jmpq *%rax
)");

static void make_context(Context* context, char* stack, size_t size, void (*body)()) {
  void** top = reinterpret_cast<void**>(stack + size);
  *--top = nullptr;  // the return address of `body`, which never returns
  *--top = reinterpret_cast<void*>(body);
  for (int saved = 0; saved < 6; ++saved) *--top = nullptr;
  context->top = top;
}

#else

#include <ucontext.h>

using Context = ucontext_t;

static void switch_context(Context* from, Context* to) { swapcontext(from, to); }

static void make_context(Context* context, char* stack, size_t size, void (*body)()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = size;
  context->uc_link = nullptr;
  makecontext(context, body, 0);
}

#endif
