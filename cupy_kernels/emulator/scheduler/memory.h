// Checks every load and store before it happens.
//
// Kernels are compiled with GCC's address and alignment instrumentation but linked against these
// callbacks, not the sanitizer libraries, which must own a process from its start.
#pragma once

#include "races.h"

// A thread that spins on memory must let the others run.
constexpr unsigned ACCESSES_PER_TURN = 1 << 16;
static unsigned accesses;

static Region arguments_region;
static const Region* recent_region;
alignas(1024) static char dynamic_shared[MAX_SHARED];

enum class Use { read, write, atomic };

[[noreturn]] static void report_misaligned(uintptr_t address, Size alignment) {
  blame_address(address);
  fail("misaligned address: the access needs %zu-byte alignment but is %zu past a multiple",
       alignment, Size(address % alignment));
}

static bool is_on_stack(uintptr_t address, Size size) {
  return Region{uintptr_t(current->stack), STACK_BYTES}.holds(address, size);
}

static bool is_builtin_variable(uintptr_t address, Size size) {
  const void* variables[] = {&threadIdx, &blockIdx, &blockDim, &gridDim};
  for (const void* variable : variables) {
    if (Region{uintptr_t(variable), sizeof(uint3)}.holds(address, size)) return true;
  }
  return false;
}

__attribute__((noinline))
static void check_beyond_stack(uintptr_t address, Size size, Use use, void* caller) {
  if (++accesses % ACCESSES_PER_TURN == 0) __ck_yield();
  if (recent_region->holds(address, size) || arguments_region.holds(address, size)) return;
  Size offset = 0;
  for (const Region* region = launch.shared; region < launch.shared + launch.shared_count;
       offset += region++->size) {
    if (!region->holds(address, size)) continue;
    if (use == Use::atomic) return;
    return check_race(offset + address - region->start, address, size, use == Use::write, caller);
  }
  for (Size i = 0; i < launch.global_count; ++i) {
    if (!launch.global[i].holds(address, size)) continue;
    recent_region = &launch.global[i];
    return;
  }
  if (size == 0 || (use == Use::read && is_builtin_variable(address, size))) return;
  blame_address(address);
  fail("out-of-bounds %s of %zu byte%s",
       use == Use::read ? "read" : use == Use::write ? "write" : "atomic update", size,
       size == 1 ? "" : "s");
}

__attribute__((always_inline))
static inline void check(uintptr_t address, Size size, Use use, Size alignment = 1) {
  // There is no thread while a static initialiser runs.
  if (!current || is_on_stack(address, size)) return;
  if (address % alignment != 0) report_misaligned(address, alignment);
  check_beyond_stack(address, size, use, __builtin_return_address(0));
}

// GCC also calls the 16-byte pair for types aligned to 8; its alignment check tells those apart.
#define CALLBACKS(size, alignment)                         \
  EXPORT void __asan_load##size##_noabort(uintptr_t at) {  \
    check(at, size, Use::read, alignment);                 \
  }                                                        \
  EXPORT void __asan_store##size##_noabort(uintptr_t at) { \
    check(at, size, Use::write, alignment);                \
  }
CALLBACKS(1, 1) CALLBACKS(2, 2) CALLBACKS(4, 4) CALLBACKS(8, 8) CALLBACKS(16, 8)
EXPORT void __asan_loadN_noabort(uintptr_t at, Size size) { check(at, size, Use::read); }
EXPORT void __asan_storeN_noabort(uintptr_t at, Size size) { check(at, size, Use::write); }
EXPORT void __asan_handle_no_return() {}
EXPORT void __asan_before_dynamic_init(const char*) {}
EXPORT void __asan_after_dynamic_init() {}

// GCC's descriptions of a type, and of the accesses that it checks itself.
struct Type {
  uint16_t kind, info;  // an integer's info is 2 * log2(bits) + is_signed
  char name[1];
};

struct Place {
  const char* file;
  uint32_t line, column;
};

struct Dereference {
  Place place;
  const Type* type;
  unsigned char log_alignment;
};

struct Subscript {
  Place place;
  const Type *array, *index;
};

EXPORT void __ubsan_handle_type_mismatch_v1(const Dereference* access, uintptr_t address) {
  const Size alignment = Size(1) << access->log_alignment;
  // A small local array lives in registers on a GPU, where two halves may be read as one word.
  if (alignment < 16 && is_on_stack(address, 1)) return;
  report_misaligned(address, alignment);
}

// The only guard of local arrays, and of one row of an array against the next.
EXPORT void __ubsan_handle_out_of_bounds_abort(const Subscript* access, uintptr_t bits) {
  const int unused = 64 - (1 << access->index->info / 2);
  const long index = access->index->info & 1 ? long(bits << unused) >> unused : long(bits);
  fail("out-of-bounds index %ld into an array of type %s", index, access->array->name);
}

EXPORT void __ck_check_atomic(const volatile void* pointer, Size size) {
  if (current && is_on_stack(uintptr_t(pointer), size)) {
    fail("atomic update of a local variable: atomics need global or shared memory");
  }
  check(uintptr_t(pointer), size, Use::atomic, size);
}

EXPORT void* __ck_copy(void* target, const void* source, Size size) {
  check(uintptr_t(source), size, Use::read);
  check(uintptr_t(target), size, Use::write);
  return memmove(target, source, size);
}

EXPORT void* __ck_fill(void* target, int byte, Size size) {
  check(uintptr_t(target), size, Use::write);
  return memset(target, byte, size);
}

EXPORT void* __ck_dynamic_shared() { return dynamic_shared; }

static void poison_shared_memory() {
  for (Size i = 0; i < launch.shared_count; ++i) {
    memset(reinterpret_cast<void*>(launch.shared[i].start), POISON, launch.shared[i].size);
  }
}

// Copies the arguments, as the driver does: the caller's need not be aligned.
static void** copy_arguments() {
  constexpr Size ALIGNMENT = 64, MAX_ARGUMENTS = 4096, MAX_BYTES = 32764;
  alignas(ALIGNMENT) static struct {
    char values[MAX_ARGUMENTS * ALIGNMENT + MAX_BYTES];
    void* pointers[MAX_ARGUMENTS];
  } copy;
  Size offset = 0, total = 0;
  for (Size i = 0; const Size size = launch.argument_sizes[i]; ++i) {
    total += size;
    if (i == MAX_ARGUMENTS || total > MAX_BYTES) fail("the kernel's parameters are too large");
    copy.pointers[i] = memcpy(copy.values + offset, launch.arguments[i], size);
    offset += (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  }
  arguments_region = {uintptr_t(&copy), sizeof copy};
  recent_region = &arguments_region;
  return copy.pointers;
}
