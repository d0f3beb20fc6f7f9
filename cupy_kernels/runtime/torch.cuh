#line 2 "torch.cuh"
// The types and macros of torch's C++ API that kernels use. The host code of `load_inline` reads
// this file too, so that both sides agree on each layout.
#define _CK_BOTH __host__ __device__ inline

namespace c10 {

#define _CK_MIXED_OPERATOR(_T, _op, _Other, _Result)                                         \
  _CK_BOTH _Result operator _op(_T _a, _Other _b) { return float(_a) _op _b; }               \
  _CK_BOTH _Result operator _op(_Other _a, _T _b) { return _a _op float(_b); }
#define _CK_OPERATOR(_T, _op)                                                                \
  _CK_BOTH _T operator _op(_T _a, _T _b) { return float(_a) _op float(_b); }                 \
  _CK_BOTH _T& operator _op##=(_T& _a, const _T& _b) { return _a = _a _op _b; }              \
  _CK_BOTH float& operator _op##=(float& _a, const _T& _b) { return _a _op##= float(_b); }  \
  _CK_MIXED_OPERATOR(_T, _op, float, float)                                                  \
  _CK_MIXED_OPERATOR(_T, _op, double, double)                                                \
  _CK_MIXED_OPERATOR(_T, _op, int, _T)                                                       \
  _CK_MIXED_OPERATOR(_T, _op, long, _T)                                                      \
  _CK_MIXED_OPERATOR(_T, _op, long long, _T)
// These would be ambiguous, since a half converts both to float and to CUDA's type.
#define _CK_COMPARISON(_T, _op)                                                              \
  _CK_BOTH bool operator _op(_T _a, _T _b) { return float(_a) _op float(_b); }               \
  _CK_MIXED_OPERATOR(_T, _op, float, bool)                                                   \
  _CK_MIXED_OPERATOR(_T, _op, double, bool)                                                  \
  _CK_MIXED_OPERATOR(_T, _op, int, bool)
#define _CK_NARROW(_T, _Cuda, _name)                                                         \
  struct alignas(2) _T {                                                                     \
    unsigned short x;                                                                        \
    _T() = default;                                                                          \
    _CK_BOTH _T(float _value) : x(__##_name##_as_ushort(__float2##_name(_value))) {}         \
    _CK_BOTH _T(const _Cuda& _value) : x(__##_name##_as_ushort(_value)) {}                   \
    _CK_BOTH operator float() const { return __##_name##2float(__ushort_as_##_name(x)); }    \
    _CK_BOTH operator _Cuda() const { return __ushort_as_##_name(x); }                       \
    _CK_BOTH _T operator-() const { return -float(*this); }                                  \
  };                                                                                         \
  _CK_OPERATOR(_T, +) _CK_OPERATOR(_T, -) _CK_OPERATOR(_T, *) _CK_OPERATOR(_T, /)            \
  _CK_COMPARISON(_T, <) _CK_COMPARISON(_T, <=) _CK_COMPARISON(_T, ==)                        \
  _CK_COMPARISON(_T, >) _CK_COMPARISON(_T, >=) _CK_COMPARISON(_T, !=)
_CK_NARROW(Half, __half, half)
_CK_NARROW(BFloat16, __nv_bfloat16, bfloat16)

}  // namespace c10

namespace std {
#define _CK_NARROW_LIMITS(_T, _Min, _Max, _Epsilon)                     \
  template <> struct numeric_limits<_T> {                               \
    static constexpr bool is_integer = false, has_infinity = true;      \
    static _CK_BOTH _T max() { return _Max; }                           \
    static _CK_BOTH _T min() { return _Min; }                           \
    static _CK_BOTH _T lowest() { return -_Max; }                       \
    static _CK_BOTH _T epsilon() { return _Epsilon; }                   \
    static _CK_BOTH _T infinity() { return INFINITY; }                  \
    static _CK_BOTH _T quiet_NaN() { return NAN; }                      \
  };
_CK_NARROW_LIMITS(c10::Half, 0x1p-14f, 65504.f, 0x1p-10f)
_CK_NARROW_LIMITS(c10::BFloat16, 0x1p-126f, 0x1.fep127f, 0x1p-7f)
}  // namespace std

namespace at {

using namespace c10;

template <class _T> struct OpMathType { using type = _T; };
template <> struct OpMathType<Half> { using type = float; };
template <> struct OpMathType<BFloat16> { using type = float; };
template <class _T> using opmath_type = typename OpMathType<_T>::type;
template <class _T, bool _Cuda>
using acc_type = std::conditional_t<
    std::numeric_limits<_T>::is_integer, int64_t,
    std::conditional_t<std::is_same_v<_T, float> && !_Cuda, double, opmath_type<_T>>>;

template <class _T> struct DefaultPtrTraits { typedef _T* PtrType; };
template <class _T> struct RestrictPtrTraits { typedef _T* __restrict__ PtrType; };

// Packed or not, an accessor holds its own sizes and strides.
template <class _T, size_t _Rank, template <class> class _Traits = DefaultPtrTraits,
          class _Index = int64_t>
struct TensorAccessor {
  _T* _data;
  _Index _sizes[_Rank], _strides[_Rank];

  _CK_BOTH _T* data() const { return _data; }
  _CK_BOTH _Index size(_Index _axis) const { return _sizes[_axis]; }
  _CK_BOTH _Index stride(_Index _axis) const { return _strides[_axis]; }
  _CK_BOTH decltype(auto) operator[](_Index _i) const {
    if constexpr (_Rank == 1) {
      return _data[_i * _strides[0]];
    } else {
      TensorAccessor<_T, _Rank - 1, _Traits, _Index> _row{_data + _i * _strides[0]};
      for (size_t _axis = 1; _axis < _Rank; ++_axis) {
        _row._sizes[_axis - 1] = _sizes[_axis];
        _row._strides[_axis - 1] = _strides[_axis];
      }
      return _row;
    }
  }
};
#define _CK_ACCESSOR(_Name, ...)                                                            \
  template <class _T, size_t _Rank, template <class> class _Traits = DefaultPtrTraits,      \
            class _Index = __VA_ARGS__>                                                     \
  using _Name = TensorAccessor<_T, _Rank, _Traits, _Index>;
_CK_ACCESSOR(GenericPackedTensorAccessor, int64_t)
_CK_ACCESSOR(PackedTensorAccessor, int64_t)
_CK_ACCESSOR(PackedTensorAccessor32, int32_t)
_CK_ACCESSOR(PackedTensorAccessor64, int64_t)

template <class _T> _CK_BOTH constexpr _T ceil_div(_T _a, _T _b) { return (_a + _b - 1) / _b; }

}  // namespace at

namespace torch {
using namespace at;
}

#define C10_HOST_DEVICE __host__ __device__
#define C10_DEVICE __device__
#define C10_WARP_SIZE 32
#define C10_LAUNCH_BOUNDS_1(threads) __launch_bounds__(threads)
#define C10_LAUNCH_BOUNDS_2(threads, blocks) __launch_bounds__(threads, blocks)
#define CUDA_KERNEL_ASSERT(condition) assert(condition)
#ifndef CUDA_KERNEL_LOOP
#define CUDA_KERNEL_LOOP(i, n)                                                            \
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < (n);               \
       i += int64_t(blockDim.x) * gridDim.x)
#endif

#ifdef __CUDACC_RTC__
template <class _T, class _U> __device__ inline _T gpuAtomicAdd(_T* _sum, _U _value) {
  if constexpr (std::is_same_v<_T, c10::Half>) {
    return atomicAdd(reinterpret_cast<__half*>(_sum), __float2half(_value));
  } else if constexpr (std::is_same_v<_T, c10::BFloat16>) {
    return atomicAdd(reinterpret_cast<__nv_bfloat16*>(_sum), __float2bfloat16(_value));
  } else if constexpr (std::numeric_limits<_T>::is_integer && sizeof(_T) == 8) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(_sum), (unsigned long long)_value);
  } else {
    return atomicAdd(_sum, _T(_value));
  }
}
#define gpuAtomicAddNoReturn gpuAtomicAdd

#define _CK_OVERLOADS(_T)                                                                        \
  __device__ inline _T atomicAdd(_T* _sum, _T _value) { return gpuAtomicAdd(_sum, _value); }     \
  __device__ inline _T __ldg(const _T* _address) { return *_address; }
_CK_OVERLOADS(c10::Half)
_CK_OVERLOADS(c10::BFloat16)
#endif
