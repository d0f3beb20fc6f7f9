// Part of runtime.cpp: tensors, and the value types around them.
#pragma once

using namespace __ck;

namespace c10 {

Error::Error(const char* type, std::string message, Object raised)
    : type(type), message(std::move(message)), raised(std::move(raised)) {}
Error::~Error() = default;
const char* Error::what() const noexcept { return message.c_str(); }

#define TORCH_NAME(T, Name, alias, python) #Name,
const char* toString(ScalarType type) {
  static const char* const names[] = {__CK_SCALAR_TYPES(TORCH_NAME) "Undefined"};
  return names[int(type)];
}
size_t elementSize(ScalarType type) {
  return to_integer(own(PyObject_GetAttr(dtypes[int(type)], NAME("itemsize"))), 0, 16);
}
bool isFloatingType(ScalarType type) {
  return own(PyObject_GetAttr(dtypes[int(type)], NAME("is_floating_point"))).pointer == TRUE;
}

Device::Device(const std::string& name) : Device(name == "cpu" ? kCPU : kCUDA) {
  TORCH_CHECK(name == "cpu" || name.substr(0, name.find(':')) == "cuda", "no device '", name, "'");
  if (name.size() > 5) __index = atoi(&name[5]);
}
std::string Device::str() const { return has_index() ? text(__type, ':', +__index) : text(__type); }

std::ostream& operator<<(std::ostream& out, ScalarType type) { return out << toString(type); }
std::ostream& operator<<(std::ostream& out, const Device& device) { return out << device.str(); }
std::ostream& operator<<(std::ostream& out, DeviceType type) {
  return out << (type == kCPU ? "cpu" : "cuda");
}
std::ostream& operator<<(std::ostream& out, const TensorOptions& options) {
  return out << "TensorOptions(dtype=" << options.dtype() << ", device=" << options.device() << ')';
}
std::ostream& operator<<(std::ostream& out, IntArrayRef list) {
  out << '[';
  for (size_t i = 0; i < list.size(); ++i) out << (i ? ", " : "") << list[i];
  return out << ']';
}

#define OPTION(name, Type, ...)                          \
  TensorOptions TensorOptions::name(Type value) const {  \
    TensorOptions result = *this;                        \
    __VA_ARGS__ = value;                                 \
    return result;                                       \
  }
OPTION(dtype, ScalarType, result.__dtype)
OPTION(device, Device, result.__has_device = true, result.__device)
OPTION(requires_grad, bool, result.__requires_grad)
OPTION(pinned_memory, bool, result.__pinned)
OPTION(memory_format, MemoryFormat, result.__format)

}  // namespace c10

static PyObject* defined(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.defined(), "the tensor is undefined");
  return tensor.__object.pointer;
}
#define GET(name) own(PyObject_GetAttr(::defined(*this), NAME(name)))
#define ASK(name) ask(::defined(*this), NAME(name))
#define GPU to_integer(ASK("get_device"), -1, 127)
static Object ask(PyObject* tensor, PyObject* method) {
  return own(PyObject_VectorcallMethod(method, &tensor, 1, nullptr));
}

at::Tensor __ck::finish(at::Tensor tensor, const at::TensorOptions& options) {
  if (options.__format && options.__format != at::MemoryFormat::Preserve) {
    tensor = tensor.contiguous(*options.__format);
  }
  if (options.__requires_grad) ask(defined(tensor), NAME("requires_grad_"));
  return tensor;
}

namespace at {

Tensor::Tensor() = default;
Tensor::Tensor(const Tensor&) = default;
Tensor::Tensor(Tensor&&) noexcept = default;
Tensor::Tensor(Object object) : __object(std::move(object)) {}
Tensor::~Tensor() = default;
Tensor& Tensor::operator=(const Tensor&) & = default;
Tensor& Tensor::operator=(const Tensor& other) && { return copy_(other), *this; }
Tensor& Tensor::operator=(const Scalar& value) && { return fill_(value), *this; }

int64_t maybe_wrap_dim(int64_t axis, int64_t rank) {
  rank = std::max<int64_t>(rank, 1);
  TORCH_CHECK_INDEX(-rank <= axis && axis < rank, "Dimension out of range (expected to be in range",
                    " of [", -rank, ", ", rank - 1, "], but got ", axis, ")");
  return axis < 0 ? axis + rank : axis;
}
static int64_t along(const Object& tuple, int64_t axis) {
  const int64_t rank = PyTuple_Size(tuple.pointer);
  TORCH_CHECK_INDEX(rank, "Dimension specified as ", axis, " but tensor has no dimensions");
  return PyLong_AsLongLong(PyTuple_GetItem(tuple.pointer, maybe_wrap_dim(axis, rank)));
}

int64_t Tensor::numel() const { return defined() ? to_integer(ASK("numel"), 0, LLONG_MAX) : 0; }
int64_t Tensor::size(int64_t axis) const { return along(GET("shape"), axis); }
int64_t Tensor::stride(int64_t axis) const { return along(ASK("stride"), axis); }
IntArrayRef Tensor::sizes() const { return from_python(GET("shape"), As<IntArrayRef>()); }
IntArrayRef Tensor::strides() const { return from_python(ASK("stride"), As<IntArrayRef>()); }
ScalarType Tensor::scalar_type() const { return from_python(GET("dtype"), As<ScalarType>()); }
bool Tensor::is_cuda() const { return defined() && (GPU >= 0 || emulating()); }
bool Tensor::is_sparse() const { return GET("is_sparse").pointer == TRUE; }
bool Tensor::requires_grad() const { return GET("requires_grad").pointer == TRUE; }
Tensor Tensor::data() const { return Tensor(GET("data")); }
Tensor Tensor::grad() const { return Tensor(GET("grad")); }
Scalar Tensor::item() const { return from_python(ASK("item"), As<Scalar>()); }

Device Tensor::device() const {
  Device device(kCUDA, GPU);
  if (!device.has_index()) return from_python(GET("device"), As<Device>());
  device.__on_gpu = true;
  return device;
}
TensorOptions Tensor::options() const { return TensorOptions(device()).dtype(scalar_type()); }

bool Tensor::is_contiguous(MemoryFormat format) const {
  if (format == MemoryFormat::Contiguous) return ASK("is_contiguous").pointer == TRUE;
  return service("is_contiguous", {__object, to_python(format)}).pointer == TRUE;
}
Tensor Tensor::contiguous(MemoryFormat format) const {
  static Operator op{"contiguous.default"};
  return format == MemoryFormat::Contiguous ? Tensor(ASK("contiguous"))
                                            : call<Tensor>(op, *this, format);
}
Tensor Tensor::cpu() const { return Tensor(ASK("cpu")); }
Tensor Tensor::cuda() const { return is_cuda() ? *this : Tensor(ASK("cuda")); }
Tensor Tensor::toType(ScalarType type) const { return to(type); }
Tensor Tensor::to(TypeMeta type, bool non_blocking, bool copy) const {
  return to(type.type, non_blocking, copy);
}
Tensor Tensor::var(int axis) const { return var(OptionalIntArrayRef(IntArrayRef(axis)), true); }
Tensor Tensor::std(int axis) const { return std(OptionalIntArrayRef(IntArrayRef(axis)), true); }

// A launch finds its tensors again by these addresses. Those on a GPU must stay free to go.
void* Tensor::data_ptr() const {
  const Object address = ASK("data_ptr");
  if (frame) {
    const Object reference = own(PyWeakref_NewRef(__object.pointer, nullptr));
    PyDict_SetItem(frame->by_address.pointer, address.pointer, reference.pointer);
    if (GPU < 0) PyList_Append(frame->on_cpu.pointer, __object.pointer);
  }
  return PyLong_AsVoidPtr(address.pointer);
}
void* Tensor::__data_of(ScalarType expected) const {
  TORCH_CHECK(scalar_type() == expected, "expected scalar type ", expected, " but found ",
              scalar_type());
  return data_ptr();
}
void Tensor::__check_accessor(size_t rank, uint64_t largest) const {
  TORCH_CHECK(size_t(dim()) == rank, "TensorAccessor expected ", rank, " dims but tensor has ",
              dim());
  TORCH_CHECK(uint64_t(numel()) <= largest, "the tensor has too many elements for this accessor");
}

Tensor __operate(const char* name, std::initializer_list<Object> operands) {
  return Tensor(apply(own(PyObject_GetAttrString(SERVICE("operator"), name)).pointer, operands));
}

namespace indexing {

Slice::Slice(optional<int64_t> start, optional<int64_t> stop, optional<int64_t> step)
    : object(own(PySlice_New(raw(to_python(start)), raw(to_python(stop)), raw(to_python(step))))) {}
TensorIndex::TensorIndex(EllipsisIndexType)
    : object(borrow(reinterpret_cast<PyObject*>(&_Py_EllipsisObject))) {}

using Indices = std::initializer_list<TensorIndex>;
static Object key(Indices indices) {
  const Object tuple = sequence(indices.size(), true);
  for (const TensorIndex& each : indices) set_item(tuple, &each - indices.begin(), each.object);
  return tuple;
}

}  // namespace indexing

Tensor Tensor::operator[](int64_t at) const { return index({at}); }
Tensor Tensor::operator[](const Tensor& at) const { return index({at.item<int64_t>()}); }
Tensor Tensor::index(indexing::Indices at) const {
  return __operate("getitem", {__object, key(at)});
}
Tensor Tensor::index_put_(indexing::Indices at, const Tensor& value) const {
  return __operate("setitem", {__object, key(at), value.__object}), *this;
}
Tensor Tensor::index_put_(indexing::Indices at, const Scalar& value) const {
  return __operate("setitem", {__object, key(at), to_python(value)}), *this;
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  return out << from_python(own(PyObject_Str(raw(tensor.__object))), As<std::string>());
}

Tensor __tensor(Object data, const TensorOptions& options) {
  const Tensor made(service("tensor", {data, dtype_of(options), __ck::device_of(options)}));
  return finish(made, options);
}
Tensor from_blob(void* data, IntArrayRef sizes, const TensorOptions& options) {
  const Object dtype = to_python(options.dtype().type), device = to_python(options.device());
  return Tensor(service("from_blob", {address(data), to_python(sizes), dtype, device}));
}

NoGradGuard::NoGradGuard() : before(service("exchange_grad_mode", {from_bool(false)})) {}
NoGradGuard::~NoGradGuard() { restore("exchange_grad_mode", {before}); }

}  // namespace at
