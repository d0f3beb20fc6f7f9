// CUDA's keywords, built-in variables and the few library names that NVRTC provides.
#pragma once

#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 0
#define __CUDA_ARCH__ 800

#define __global__
#define __device__
#define __host__
#define __constant__
#define __managed__
#define __grid_constant__
#define __forceinline__ inline
#define __inline_hint__
#define __noinline__
#define __cluster_dims__(...) \
  _Pragma("GCC error \"the emulator does not support thread block clusters\"")
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((void)0)
#define __assume(condition) ((void)0)

// Thread-local storage marks a shared variable in the library's symbol table, where the scheduler
// finds it. None can exceed 48 KiB, so this alignment leaves a gap that an overrun falls into.
#define __shared__ __attribute__((aligned(65536))) thread_local

#define NULL __null
#define printf __ck_printf
#define offsetof(type, member) __builtin_offsetof(type, member)
#define __ck_ptx(...) __ck_inline_ptx(#__VA_ARGS__)
#define __CK_IGNORED(...)

typedef __ck::Size size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
typedef long clock_t;

// Constant for each thread: the scheduler rewrites them only while it changes threads.
extern "C" {
extern const uint3 threadIdx, blockIdx;
extern const dim3 blockDim, gridDim;
}
constexpr int warpSize = 32;

[[noreturn]] inline void __trap() { __ck_fail("the kernel called __trap()"); }
[[noreturn]] inline void __brkpt() { __ck_fail("the kernel called __brkpt()"); }
inline void __nanosleep(unsigned) { __ck_yield(); }
inline long long clock64() { return __ck_clock(); }
inline clock_t clock() { return __ck_clock(); }

#define memcpy __ck_copy
#define memset __ck_fill

inline void* operator new(size_t, void* place) noexcept { return place; }
inline void* operator new[](size_t, void* place) noexcept { return place; }

namespace __ck {

template <class T> struct Same { using type = T; };
template <class T> struct Plain { using type = T; };
template <class T> struct Plain<T&> { using type = T; };
template <class T> struct Plain<T&&> { using type = T; };
// A parameter of this type is converted rather than deduced.
template <class T> using Exactly = typename Same<T>::type;

// Initialises the reference that an `extern __shared__` array is rewritten to.
struct DynamicShared {
  template <class Array>
  operator Array&() const { return *static_cast<Array*>(__ck_dynamic_shared()); }
};

template <Size... I> struct Indices {};

template <class... Parameters, Size... I>
inline void call(void (*kernel)(Parameters...), void** arguments, Indices<I...>) {
  kernel(*static_cast<Parameters*>(arguments[I])...);
}

template <class... Parameters>
inline void call(void (*kernel)(Parameters...), void** arguments) {
  call(kernel, arguments, Indices<__integer_pack(sizeof...(Parameters))...>{});
}

// The size of each parameter, then 0.
template <class... Parameters>
inline const Size* parameter_sizes(void (*)(Parameters...)) {
  static const Size sizes[] = {sizeof(Parameters)..., 0};
  return sizes;
}

}  // namespace __ck

namespace std {

template <class T>
constexpr typename __ck::Plain<T>::type&& move(T&& value) noexcept {
  return static_cast<typename __ck::Plain<T>::type&&>(value);
}

template <class T>
constexpr T&& forward(typename __ck::Plain<T>::type& value) noexcept {
  return static_cast<T&&>(value);
}

template <class T>
class initializer_list {
  const T* first;
  ::size_t count;
  constexpr initializer_list(const T* first, ::size_t count) : first(first), count(count) {}

public:
  constexpr initializer_list() : first(nullptr), count(0) {}
  constexpr ::size_t size() const { return count; }
  constexpr const T* begin() const { return first; }
  constexpr const T* end() const { return first + count; }
};

}  // namespace std

// Cache hints change nothing here.
#define __CK_LOAD(name) \
  template <class T> inline T name(const T* address) { return *address; }
#define __CK_STORE(name) \
  template <class T> inline void name(T* address, __ck::Exactly<T> value) { *address = value; }
__CK_LOAD(__ldg) __CK_LOAD(__ldca) __CK_LOAD(__ldcg) __CK_LOAD(__ldcs) __CK_LOAD(__ldlu)
__CK_LOAD(__ldcv)
__CK_STORE(__stwb) __CK_STORE(__stcg) __CK_STORE(__stcs) __CK_STORE(__stwt)

// Written to depend on NDEBUG where it is used, since a kernel's defines follow this header.
#define __CK_TEXT(tokens) #tokens
#define __CK_EXPANDED(tokens) __CK_TEXT(tokens)
#define assert(...)                                                   \
  (sizeof(__CK_EXPANDED(NDEBUG)) != sizeof("NDEBUG") || (__VA_ARGS__) \
       ? (void)0                                                      \
       : __ck_fail("assertion failed: " #__VA_ARGS__))
