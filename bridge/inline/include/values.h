// References to Python objects, errors, and the small value types of torch's API.
#pragma once

struct _object;

namespace __ck {

// Owns one reference. An empty one stands for None.
class Object {
public:
  Object() = default;
  Object(const Object&);
  Object(Object&&) noexcept;
  Object& operator=(Object) noexcept;
  ~Object();
  bool is_none() const { return !pointer; }
  _object* pointer = nullptr;
};

// Calls a function of services.py.
Object service(const char* name, std::initializer_list<Object> arguments);

template <class... Parts> std::string text(const Parts&... parts) {
  std::ostringstream stream;
  ((stream << parts), ..., void());
  return stream.str();
}

}  // namespace __ck

namespace c10 {

// `type` names a built-in Python exception. One that Python raised is kept in `raised`.
struct Error : std::exception {
  Error(const char* type, std::string message, __ck::Object raised = {});
  ~Error() override;
  const char* what() const noexcept override;
  const char* what_without_backtrace() const noexcept { return what(); }
  const char* type;
  std::string message;
  __ck::Object raised;
};

using std::make_optional, std::nullopt, std::nullopt_t, std::optional, std::string_view;

// The C++ type, the name, the names of the constants, and torch's name in Python. In torch's order.
#define __CK_SCALAR_TYPES(X)                                                                    \
  X(uint8_t, Byte, kUInt8, "uint8") X(int8_t, Char, kInt8, "int8")                              \
  X(int16_t, Short, kInt16, "int16") X(int, Int, kInt32, "int32")                               \
  X(int64_t, Long, kInt64, "int64") X(c10::Half, Half, kFloat16, "float16")                     \
  X(float, Float, kFloat32, "float32") X(double, Double, kFloat64, "float64")                   \
  X(__ck::Opaque<0>, ComplexHalf, kComplex32, "complex32")                                      \
  X(__ck::Opaque<1>, ComplexFloat, kComplex64, "complex64")                                     \
  X(__ck::Opaque<2>, ComplexDouble, kComplex128, "complex128") X(bool, Bool, kBoolean, "bool")  \
  X(__ck::Opaque<3>, QInt8, kQuantizedInt8, "qint8")                                            \
  X(__ck::Opaque<4>, QUInt8, kQuantizedUInt8, "quint8")                                         \
  X(__ck::Opaque<5>, QInt32, kQuantizedInt32, "qint32")                                         \
  X(c10::BFloat16, BFloat16, kBF16, "bfloat16")                                                 \
  X(uint16_t, UInt16, kU16, "uint16") X(uint32_t, UInt32, kU32, "uint32")                       \
  X(uint64_t, UInt64, kU64, "uint64")                                                           \
  X(__ck::Opaque<6>, Float8_e4m3fn, kE4M3, "float8_e4m3fn")                                     \
  X(__ck::Opaque<7>, Float8_e5m2, kE5M2, "float8_e5m2")

#define __CK_ENUMERATOR(T, Name, alias, python) Name,
enum class ScalarType : int8_t { __CK_SCALAR_TYPES(__CK_ENUMERATOR) Undefined };
#define __CK_CONSTANTS(T, Name, alias, python) \
  constexpr ScalarType k##Name = ScalarType::Name, alias = ScalarType::Name;
__CK_SCALAR_TYPES(__CK_CONSTANTS)
constexpr ScalarType kF16 = kHalf, kF32 = kFloat, kF64 = kDouble, kU8 = kByte, kI8 = kChar,
                     kI16 = kShort, kI32 = kInt, kI64 = kLong;
using Dtype = ScalarType;

const char* toString(ScalarType);
size_t elementSize(ScalarType);
bool isFloatingType(ScalarType);
std::ostream& operator<<(std::ostream&, ScalarType);

template <class T> struct CppTypeToScalarType;
namespace impl {
template <ScalarType> struct ScalarTypeToCPPType;
}

}  // namespace c10

namespace __ck {
template <int> struct Opaque;
}

namespace c10 {

#define __CK_MAPPINGS(T, Name, alias, python)                                                   \
  template <> struct CppTypeToScalarType<T> : std::integral_constant<ScalarType, k##Name> {};   \
  template <> struct impl::ScalarTypeToCPPType<k##Name> { using type = T; };
__CK_SCALAR_TYPES(__CK_MAPPINGS)

// What `dtype()` returns.
struct TypeMeta {
  ScalarType type;
  TypeMeta(ScalarType type) : type(type) {}
  operator ScalarType() const { return type; }
  ScalarType toScalarType() const { return type; }
  size_t itemsize() const { return elementSize(type); }
  const char* name() const { return toString(type); }
};
inline ScalarType typeMetaToScalarType(TypeMeta meta) { return meta; }

enum class Layout : int8_t { Strided };
enum class MemoryFormat : int8_t { Contiguous, Preserve, ChannelsLast, ChannelsLast3d };
enum class DeviceType : int8_t { CPU, CUDA };
constexpr Layout kStrided = Layout::Strided;
constexpr DeviceType kCPU = DeviceType::CPU, kCUDA = DeviceType::CUDA;
using DeviceIndex = int8_t;
struct Generator {};

struct Device {
  Device(DeviceType type, int index = -1) : __type(type), __index(index) {}
  Device(const std::string& name);
  Device(const char* name) : Device(std::string(name)) {}
  DeviceType type() const { return __type; }
  DeviceIndex index() const { return __index; }
  bool has_index() const { return __index >= 0; }
  bool is_cuda() const { return __type == kCUDA; }
  bool is_cpu() const { return __type == kCPU; }
  std::string str() const;
  bool operator==(const Device& other) const {
    return __type == other.__type && __index == other.__index;
  }
  bool operator!=(const Device& other) const { return !(*this == other); }

  DeviceType __type;
  DeviceIndex __index;
  bool __on_gpu = false;  // Read from a tensor on a GPU, so it means the GPU in the emulator too.
};
std::ostream& operator<<(std::ostream&, const Device&);
std::ostream& operator<<(std::ostream&, DeviceType);

struct TensorOptions {
  TensorOptions() = default;
  TensorOptions(ScalarType type) : __dtype(type) {}
  TensorOptions(TypeMeta type) : __dtype(type) {}
  TensorOptions(Device device) : __device(device), __has_device(true) {}
  TensorOptions(DeviceType type) : TensorOptions(Device(type)) {}
  TensorOptions(Layout) {}
  TensorOptions(MemoryFormat format) : __format(format) {}

  TensorOptions dtype(ScalarType) const;
  template <class T> TensorOptions dtype() const { return dtype(CppTypeToScalarType<T>::value); }
  TensorOptions device(Device) const;
  TensorOptions device(DeviceType type, int index) const { return device(Device(type, index)); }
  TensorOptions layout(Layout) const { return *this; }
  TensorOptions requires_grad(bool) const;
  TensorOptions pinned_memory(bool) const;
  TensorOptions memory_format(MemoryFormat) const;
  TypeMeta dtype() const { return __dtype == ScalarType::Undefined ? kFloat : __dtype; }
  Device device() const { return __device; }

  ScalarType __dtype = ScalarType::Undefined;
  Device __device = kCPU;
  bool __has_device = false, __requires_grad = false, __pinned = false;
  optional<MemoryFormat> __format;
};
std::ostream& operator<<(std::ostream&, const TensorOptions&);
inline std::ostream& operator<<(std::ostream& out, TypeMeta meta) { return out << meta.type; }
inline TensorOptions dtype(ScalarType type) { return type; }
template <class T> TensorOptions dtype() { return CppTypeToScalarType<T>::value; }
inline TensorOptions device(Device device) { return device; }
inline TensorOptions requires_grad(bool on = true) { return TensorOptions().requires_grad(on); }

struct Scalar {
  template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
  Scalar(T value)
      : __value(value), __whole(std::is_integral_v<T> ? int64_t(value) : 0),
        __type(std::is_same_v<T, bool> ? kBool : std::is_integral_v<T> ? kLong : kDouble) {}
  Scalar(Half value) : Scalar(float(value)) {}
  Scalar(BFloat16 value) : Scalar(float(value)) {}
  template <class T> T to() const { return __type == kDouble ? T(__value) : T(__whole); }
  float toFloat() const { return to<float>(); }
  double toDouble() const { return to<double>(); }
  int toInt() const { return to<int>(); }
  int64_t toLong() const { return to<int64_t>(); }
  bool toBool() const { return to<bool>(); }

  double __value;
  int64_t __whole;
  ScalarType __type;
};

template <class T> class ArrayRef {
public:
  using value_type = T;
  ArrayRef() = default;
  ArrayRef(const T& one) : first(&one), count(1) {}
  ArrayRef(const T* first, size_t count) : first(first), count(count) {}
  ArrayRef(const std::initializer_list<T>& list) : first(std::begin(list)), count(list.size()) {}
  ArrayRef(const std::vector<T>& vector) : first(vector.data()), count(vector.size()) {}
  template <size_t N> ArrayRef(const std::array<T, N>& array) : first(array.data()), count(N) {}
  template <size_t N> ArrayRef(const T (&array)[N]) : first(array), count(N) {}

  const T* begin() const { return first; }
  const T* end() const { return first + count; }
  const T* data() const { return first; }
  size_t size() const { return count; }
  bool empty() const { return !count; }
  const T& operator[](size_t i) const { return at(i); }
  const T& front() const { return at(0); }
  const T& back() const { return at(count - 1); }
  const T& at(size_t i) const {
    if (i >= count) throw Error("IndexError", __ck::text("no index ", i, " in a list of ", count));
    return first[i];
  }
  ArrayRef slice(size_t from) const { return {first + from, count - from}; }
  ArrayRef slice(size_t from, size_t length) const { return {first + from, length}; }
  std::vector<T> vec() const { return {begin(), end()}; }
  bool equals(ArrayRef other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }
  friend bool operator==(ArrayRef a, ArrayRef b) { return a.equals(b); }
  friend bool operator!=(ArrayRef a, ArrayRef b) { return !a.equals(b); }

private:
  const T* first = nullptr;
  size_t count = 0;
};
using IntArrayRef = ArrayRef<int64_t>;
using IntList = IntArrayRef;
std::ostream& operator<<(std::ostream&, IntArrayRef);

struct OptionalIntArrayRef : IntArrayRef {
  using IntArrayRef::IntArrayRef;
  OptionalIntArrayRef(IntArrayRef list) : IntArrayRef(list) {}
  OptionalIntArrayRef(nullopt_t = nullopt) : __given(false) {}
  bool __given = true;
};

}  // namespace c10

namespace caffe2 {
using c10::TypeMeta;
}
