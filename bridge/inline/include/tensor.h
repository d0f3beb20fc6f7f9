// The tensor. Written out here is only what ATen has no operator for, or what is asked so often
// that it must be quick. aten.py generates the rest from torch's own schemas.
#pragma once

namespace at {

class Tensor;
using TensorList = ArrayRef<Tensor>;
namespace indexing {
struct TensorIndex;
}

}  // namespace at

namespace __ck {

// An overload of an ATen operator, such as "sum.dim_IntList". It is looked up at its first call.
struct Operator {
  const char* name;
  _object* resolved = nullptr;
};
Object invoke(Operator&, const Object* arguments, size_t count);
template <class Result, class... Arguments> Result call(Operator&, const Arguments&...);
template <class Result, class... Arguments>
Result make(const at::TensorOptions&, Operator&, const Arguments&...);

// The parts of TensorOptions, which a schema takes one by one.
Object dtype_of(const at::TensorOptions&);
Object device_of(const at::TensorOptions&);
Object pinned_of(const at::TensorOptions&);

}  // namespace __ck

namespace at {

class Tensor {
public:
  Tensor();
  Tensor(const Tensor&);
  Tensor(Tensor&&) noexcept;
  explicit Tensor(__ck::Object);
  ~Tensor();
  Tensor& operator=(const Tensor&) &;
  // As in torch, assigning to a temporary such as `x[0]` writes the elements.
  Tensor& operator=(const Tensor&) &&;
  Tensor& operator=(const Scalar&) &&;

  bool defined() const { return !__object.is_none(); }
  int64_t dim() const { return sizes().size(); }
  int64_t ndimension() const { return dim(); }
  int64_t numel() const;
  int64_t size(int64_t axis) const;
  int64_t stride(int64_t axis) const;
  IntArrayRef sizes() const;
  IntArrayRef strides() const;
  int64_t element_size() const { return elementSize(scalar_type()); }
  size_t itemsize() const { return element_size(); }
  size_t nbytes() const { return numel() * itemsize(); }
  ScalarType scalar_type() const;
  TypeMeta dtype() const { return scalar_type(); }
  Layout layout() const { return kStrided; }
  Device device() const;
  int64_t get_device() const { return device().index(); }
  bool is_cuda() const;
  bool is_cpu() const { return !is_cuda(); }
  bool is_sparse() const;
  bool requires_grad() const;
  bool is_contiguous(MemoryFormat = MemoryFormat::Contiguous) const;
  bool is_same(const Tensor& other) const { return __object.pointer == other.__object.pointer; }
  TensorOptions options() const;
  Tensor contiguous(MemoryFormat = MemoryFormat::Contiguous) const;
  Tensor cpu() const;
  Tensor cuda() const;
  Tensor toType(ScalarType) const;
  Tensor to(TypeMeta, bool non_blocking = false, bool copy = false) const;
  Tensor data() const;
  Tensor grad() const;

  // What the deprecated `type()` returns, which old files give to AT_DISPATCH.
  struct Type {
    ScalarType type;
    bool cuda;
    operator ScalarType() const { return type; }
    ScalarType scalarType() const { return type; }
    bool is_cuda() const { return cuda; }
  };
  Type type() const { return {scalar_type(), is_cuda()}; }

  void* data_ptr() const;
  void* mutable_data_ptr() const { return data_ptr(); }
  const void* const_data_ptr() const { return data_ptr(); }
  template <class T> T* data_ptr() const {
    return static_cast<T*>(__data_of(CppTypeToScalarType<std::remove_const_t<T>>::value));
  }
  template <class T> T* data() const { return data_ptr<T>(); }
  template <class T> T* mutable_data_ptr() const { return data_ptr<T>(); }
  template <class T> const T* const_data_ptr() const { return data_ptr<T>(); }
  Scalar item() const;
  template <class T> T item() const { return item().to<T>(); }

#define __CK_ACCESSOR(name, DefaultIndex)                                                          \
  template <class T, size_t Rank, template <class> class Traits = DefaultPtrTraits,                \
            class Index = DefaultIndex>                                                            \
  TensorAccessor<T, Rank, Traits, Index> name() const {                                            \
    __check_accessor(Rank, std::numeric_limits<Index>::max());                                     \
    TensorAccessor<T, Rank, Traits, Index> result{data_ptr<T>()};                                  \
    std::copy_n(sizes().begin(), Rank, result._sizes);                                             \
    std::copy_n(strides().begin(), Rank, result._strides);                                         \
    return result;                                                                                 \
  }
  __CK_ACCESSOR(accessor, int64_t)
  __CK_ACCESSOR(packed_accessor, int64_t)
  __CK_ACCESSOR(generic_packed_accessor, int64_t)
  __CK_ACCESSOR(packed_accessor32, int32_t)
  __CK_ACCESSOR(packed_accessor64, int64_t)

  Tensor operator[](int64_t index) const;
  Tensor operator[](const Tensor& index) const;
  Tensor index(std::initializer_list<indexing::TensorIndex>) const;
  Tensor index_put_(std::initializer_list<indexing::TensorIndex>, const Tensor&) const;
  Tensor index_put_(std::initializer_list<indexing::TensorIndex>, const Scalar&) const;

  // Or the axis would be taken for `unbiased`.
  Tensor var(int axis) const;
  Tensor std(int axis) const;

#include "aten_methods.h"

  __ck::Object __object;

private:
  void* __data_of(ScalarType expected) const;
  void __check_accessor(size_t rank, uint64_t largest) const;
};

std::ostream& operator<<(std::ostream&, const Tensor&);
inline Tensor var(const Tensor& tensor, int axis) { return tensor.var(axis); }
inline Tensor std(const Tensor& tensor, int axis) { return tensor.std(axis); }

// Python's operator of that name, from its `operator` module.
Tensor __operate(const char* name, std::initializer_list<__ck::Object> operands);

}  // namespace at
