// The macros that check, warn and dispatch on a dtype.
#pragma once

namespace __ck {

template <class... Parts>
[[noreturn]] void fail(const char* type, const char* otherwise, const Parts&... parts) {
  throw c10::Error(type, sizeof...(Parts) ? text(parts...) : otherwise);
}

template <at::ScalarType Type> using Cpp = typename c10::impl::ScalarTypeToCPPType<Type>::type;

}  // namespace __ck

namespace c10 {
template <class... Parts> std::string str(const Parts&... parts) { return __ck::text(parts...); }
}

#define __CK_CHECK(type, condition, ...)                                                        \
  if (!(condition)) {                                                                           \
    ::__ck::fail(type, "Expected " #condition " to be true, but got false.", ##__VA_ARGS__);    \
  }
#define TORCH_CHECK(...) __CK_CHECK("RuntimeError", __VA_ARGS__)
#define TORCH_CHECK_TYPE(...) __CK_CHECK("TypeError", __VA_ARGS__)
#define TORCH_CHECK_VALUE(...) __CK_CHECK("ValueError", __VA_ARGS__)
#define TORCH_CHECK_INDEX(...) __CK_CHECK("IndexError", __VA_ARGS__)
#define TORCH_CHECK_NOT_IMPLEMENTED(...) __CK_CHECK("NotImplementedError", __VA_ARGS__)
#define __CK_COMPARE(a, op, b) \
  TORCH_CHECK((a) op (b), "Check failed: " #a " " #op " " #b " (", (a), " vs. ", (b), ")")
#define TORCH_CHECK_EQ(a, b) __CK_COMPARE(a, ==, b)
#define TORCH_CHECK_NE(a, b) __CK_COMPARE(a, !=, b)
#define TORCH_CHECK_LT(a, b) __CK_COMPARE(a, <, b)
#define TORCH_CHECK_LE(a, b) __CK_COMPARE(a, <=, b)
#define TORCH_CHECK_GT(a, b) __CK_COMPARE(a, >, b)
#define TORCH_CHECK_GE(a, b) __CK_COMPARE(a, >=, b)
#define TORCH_INTERNAL_ASSERT TORCH_CHECK
#define AT_ASSERT TORCH_CHECK
#define AT_ASSERTM TORCH_CHECK
#define AT_ERROR(...) ::__ck::fail("RuntimeError", "", __VA_ARGS__)
#define TORCH_WARN(...) ::__ck::service("warn", {::__ck::to_python(::__ck::text(__VA_ARGS__))});
#define TORCH_WARN_ONCE TORCH_WARN

#define AT_DISPATCH_SWITCH(TYPE, NAME, ...)                                                    \
  [&] {                                                                                        \
    const ::at::ScalarType __type = TYPE;                                                      \
    switch (__type) {                                                                          \
      __VA_ARGS__                                                                              \
      default:                                                                                 \
        ::__ck::fail("NotImplementedError", "", '"', NAME, "\" not implemented for '", __type, \
                     "'");                                                                     \
    }                                                                                          \
  }()
#define __CK_CASE(TYPE, alias, ...)  \
  case TYPE: {                       \
    using alias = ::__ck::Cpp<TYPE>; \
    return __VA_ARGS__();            \
  }
#define AT_DISPATCH_CASE(TYPE, ...) __CK_CASE(TYPE, scalar_t, __VA_ARGS__)
#define __CK_TWO(A, B, ...) AT_DISPATCH_CASE(A, __VA_ARGS__) AT_DISPATCH_CASE(B, __VA_ARGS__)
#define AT_DISPATCH_CASE_FLOATING_TYPES(...) __CK_TWO(::at::kDouble, ::at::kFloat, __VA_ARGS__)
#define AT_DISPATCH_CASE_REDUCED_FLOATING_TYPES(...) \
  __CK_TWO(::at::kHalf, ::at::kBFloat16, __VA_ARGS__)
#define AT_DISPATCH_CASE_INTEGRAL_TYPES(...)                                                    \
  __CK_TWO(::at::kByte, ::at::kChar, __VA_ARGS__) __CK_TWO(::at::kInt, ::at::kLong, __VA_ARGS__) \
  AT_DISPATCH_CASE(::at::kShort, __VA_ARGS__)
#define AT_DISPATCH_CASE_ALL_TYPES(...) \
  AT_DISPATCH_CASE_INTEGRAL_TYPES(__VA_ARGS__) AT_DISPATCH_CASE_FLOATING_TYPES(__VA_ARGS__)

#define __CK_AND0(SET, TYPE, NAME, ...) \
  AT_DISPATCH_SWITCH(TYPE, NAME, AT_DISPATCH_CASE_##SET##_TYPES(__VA_ARGS__))
#define __CK_AND1(SET, A, TYPE, NAME, ...)                                   \
  AT_DISPATCH_SWITCH(TYPE, NAME, AT_DISPATCH_CASE_##SET##_TYPES(__VA_ARGS__) \
                     AT_DISPATCH_CASE(A, __VA_ARGS__))
#define __CK_AND2(SET, A, B, TYPE, NAME, ...)                                \
  AT_DISPATCH_SWITCH(TYPE, NAME, AT_DISPATCH_CASE_##SET##_TYPES(__VA_ARGS__) \
                     __CK_TWO(A, B, __VA_ARGS__))
#define __CK_AND3(SET, A, B, C, TYPE, NAME, ...)                             \
  AT_DISPATCH_SWITCH(TYPE, NAME, AT_DISPATCH_CASE_##SET##_TYPES(__VA_ARGS__) \
                     __CK_TWO(A, B, __VA_ARGS__) AT_DISPATCH_CASE(C, __VA_ARGS__))
#define AT_DISPATCH_FLOATING_TYPES(...) __CK_AND0(FLOATING, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND(...) __CK_AND1(FLOATING, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND2(...) __CK_AND2(FLOATING, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND3(...) __CK_AND3(FLOATING, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND_HALF(...) __CK_AND1(FLOATING, ::at::kHalf, __VA_ARGS__)
#define AT_DISPATCH_REDUCED_FLOATING_TYPES(...) __CK_AND0(REDUCED_FLOATING, __VA_ARGS__)
#define AT_DISPATCH_INTEGRAL_TYPES(...) __CK_AND0(INTEGRAL, __VA_ARGS__)
#define AT_DISPATCH_INTEGRAL_TYPES_AND(...) __CK_AND1(INTEGRAL, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES(...) __CK_AND0(ALL, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND(...) __CK_AND1(ALL, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND2(...) __CK_AND2(ALL, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND3(...) __CK_AND3(ALL, __VA_ARGS__)
#define AT_DISPATCH_INDEX_TYPES(TYPE, NAME, ...)                             \
  AT_DISPATCH_SWITCH(TYPE, NAME, __CK_CASE(::at::kInt, index_t, __VA_ARGS__) \
                     __CK_CASE(::at::kLong, index_t, __VA_ARGS__))
