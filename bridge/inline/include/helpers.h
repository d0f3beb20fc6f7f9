// Operators, indexing, and the functions of torch's C++ API that have no schema.
#pragma once

namespace at {

#define __CK_BINARY(op, name, A, B)                                                  \
  inline Tensor operator op(const A& a, const B& b) {                                \
    return __operate(name, {__ck::to_python(a), __ck::to_python(b)});                \
  }
#define __CK_OPERATOR(op, name)           \
  __CK_BINARY(op, name, Tensor, Tensor)   \
  __CK_BINARY(op, name, Tensor, Scalar)   \
  __CK_BINARY(op, name, Scalar, Tensor)
#define __CK_ARITHMETIC(op, name)               \
  __CK_OPERATOR(op, name)                       \
  __CK_BINARY(op##=, "i" name, Tensor, Tensor)  \
  __CK_BINARY(op##=, "i" name, Tensor, Scalar)
__CK_ARITHMETIC(+, "add") __CK_ARITHMETIC(-, "sub") __CK_ARITHMETIC(*, "mul")
__CK_ARITHMETIC(/, "truediv") __CK_OPERATOR(%, "mod")
__CK_OPERATOR(&, "and_") __CK_OPERATOR(|, "or_") __CK_OPERATOR(^, "xor")
__CK_OPERATOR(==, "eq") __CK_OPERATOR(!=, "ne") __CK_OPERATOR(<, "lt") __CK_OPERATOR(<=, "le")
__CK_OPERATOR(>, "gt") __CK_OPERATOR(>=, "ge")
inline Tensor operator-(const Tensor& a) { return __operate("neg", {a.__object}); }
inline Tensor operator~(const Tensor& a) { return __operate("invert", {a.__object}); }

namespace indexing {

constexpr nullopt_t None = nullopt;
constexpr struct EllipsisIndexType {
} Ellipsis;

struct Slice {
  Slice(optional<int64_t> start = None, optional<int64_t> stop = None,
        optional<int64_t> step = None);
  __ck::Object object;
};

struct TensorIndex {
  template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
  TensorIndex(T index) : object(__ck::to_python(index)) {}
  TensorIndex(nullopt_t) {}
  TensorIndex(EllipsisIndexType);
  TensorIndex(const char*) : TensorIndex(Ellipsis) {}
  TensorIndex(const Slice& slice) : object(slice.object) {}
  TensorIndex(const Tensor& tensor) : object(tensor.__object) {}
  __ck::Object object;
};

}  // namespace indexing

Tensor __tensor(__ck::Object data, const TensorOptions&);
template <class T> Tensor tensor(const T& data, const TensorOptions& options = {}) {
  return __tensor(__ck::to_python(data), options);
}
template <class T> Tensor tensor(std::initializer_list<T> data, const TensorOptions& options = {}) {
  return __tensor(__ck::list_of(data), options);
}
Tensor from_blob(void* data, IntArrayRef sizes, const TensorOptions& = {});

int64_t maybe_wrap_dim(int64_t axis, int64_t rank);
inline Device device_of(const Tensor& tensor) { return tensor.device(); }

template <class Body> void parallel_for(int64_t begin, int64_t end, int64_t, const Body& body) {
  if (begin < end) body(begin, end);
}

namespace Reduction {
enum Reduction { None, Mean, Sum };
}

class NoGradGuard {
public:
  NoGradGuard();
  ~NoGradGuard();

private:
  __ck::Object before;
};

}  // namespace at
