// Part of runtime.cpp: references, errors, conversions and calls.
#pragma once

namespace __ck {

static PyObject* const NONE = reinterpret_cast<PyObject*>(&_Py_NoneStruct);
static PyObject* const TRUE = reinterpret_cast<PyObject*>(&_Py_TrueStruct);
static PyObject* services;

// The call from Python that this thread is in.
struct Frame {
  explicit Frame(bool has_kernels);
  ~Frame();
  Frame* outer;
  bool has_kernels, from_torch = false;
  // The tensors whose addresses were taken: a weak reference by address, and those on the CPU.
  Object by_address, on_cpu;
};
static thread_local Frame* frame;

// A library's static tensors outlive the interpreter.
Object::~Object() {
  if (pointer && Py_IsInitialized()) Py_DecRef(pointer);
}
Object::Object(const Object& other) : pointer(other.pointer) { Py_IncRef(pointer); }
Object::Object(Object&& other) noexcept : pointer(std::exchange(other.pointer, nullptr)) {}
Object& Object::operator=(Object other) noexcept {
  std::swap(pointer, other.pointer);
  return *this;
}

static PyObject* raw(const Object& object) { return object.pointer ? object.pointer : NONE; }

static Object borrow(PyObject* pointer) {
  Object object;
  if (pointer != NONE) Py_IncRef(object.pointer = pointer);
  return object;
}

static PyObject* release(const Object& object) {
  Py_IncRef(raw(object));
  return raw(object);
}

// Takes over what a function of CPython returned, or throws what it raised.
static Object own(PyObject* pointer) {
  if (!pointer) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback) PyException_SetTraceback(value, traceback);
    Py_DecRef(type);
    Py_DecRef(traceback);
    const Object raised = own(value);
    throw c10::Error("", from_python(own(PyObject_Str(value)), As<std::string>()), raised);
  }
  Object object;
  if (pointer == NONE) Py_DecRef(pointer);
  else object.pointer = pointer;
  return object;
}

// What is looked up once, and never freed.
#define ONCE(...) ([] { static PyObject* kept; return kept ? kept : kept = (__VA_ARGS__); }())
#define NAME(name) ONCE(PyUnicode_InternFromString(name))
#define SERVICE(name) ONCE(release(own(PyObject_GetAttrString(services, name))))

static Object apply(PyObject* function, std::initializer_list<Object> arguments) {
  PyObject* pointers[8];
  std::transform(arguments.begin(), arguments.end(), pointers, raw);
  return own(PyObject_Vectorcall(function, pointers, arguments.size(), nullptr));
}

Object service(const char* name, std::initializer_list<Object> arguments) {
  return apply(own(PyObject_GetAttrString(services, name)).pointer, arguments);
}

long long number(const char* name, std::initializer_list<Object> arguments) {
  return to_integer(service(name, arguments), LLONG_MIN, LLONG_MAX);
}

// For destructors, which must not throw even at a Ctrl-C.
static void restore(const char* name, std::initializer_list<Object> arguments) noexcept {
  try {
    service(name, arguments);
  } catch (const c10::Error&) {
  }
}

// Whether the CPU stands for the GPU.
static bool emulating() {
  return frame && frame->has_kernels &&
         own(PyObject_GetAttr(SERVICE("state"), NAME("emulating"))).pointer == TRUE;
}

// services.py resolves an operator to its function and the names of its last, keyword, arguments.
Object invoke(Operator& op, const Object* arguments, size_t count) {
  if (!op.resolved) op.resolved = release(service("resolve", {to_python(op.name)}));
  PyObject* const names = PyTuple_GetItem(op.resolved, 1);
  const size_t positional = count - PyTuple_Size(names);
  PyObject* pointers[64];
  std::transform(arguments, arguments + positional, pointers, raw);
  const size_t given = std::count_if(arguments + positional, arguments + count,
                                     [](const Object& each) { return !each.is_none(); });
  const Object keywords = given ? sequence(given, true) : Object();
  for (size_t i = positional, k = 0; i < count; ++i) {
    if (arguments[i].is_none()) continue;
    pointers[positional + k] = arguments[i].pointer;
    PyTuple_SetItem(keywords.pointer, k++, release(borrow(PyTuple_GetItem(names, i - positional))));
  }
  PyObject* const function = PyTuple_GetItem(op.resolved, 0);
  return own(PyObject_Vectorcall(function, pointers, positional, keywords.pointer));
}

Object from_integer(long long value) { return own(PyLong_FromLongLong(value)); }
Object from_unsigned(unsigned long long value) { return own(PyLong_FromUnsignedLongLong(value)); }
Object from_real(double value) { return own(PyFloat_FromDouble(value)); }
Object from_bool(bool value) { return own(PyBool_FromLong(value)); }
Object sequence(size_t size, bool is_tuple) {
  return own((is_tuple ? PyTuple_New : PyList_New)(size));
}
void set_item(const Object& items, size_t index, Object value) {
  const bool is_tuple = PyObject_IsInstance(items.pointer, SERVICE("Tuple"));
  (is_tuple ? PyTuple_SetItem : PyList_SetItem)(items.pointer, index, release(value));
}

Object to_python(std::string_view text) {
  return own(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}
Object to_python(const at::Tensor& tensor) { return tensor.__object; }
Object to_python(at::IntArrayRef list) { return list_of(list); }
Object to_python(at::OptionalIntArrayRef list) { return list.__given ? list_of(list) : Object(); }
Object to_python(const at::Scalar& scalar) {
  if (scalar.__type == at::kBool) return from_bool(scalar.__whole);
  return scalar.__type == at::kLong ? from_integer(scalar.__whole) : from_real(scalar.__value);
}
Object to_python(at::MemoryFormat format) { return item(borrow(SERVICE("FORMATS")), int(format)); }

#define PYTHON_NAME(T, Name, alias, python) python,
static PyObject* dtypes[int(at::ScalarType::Undefined) + 1];
static void find_dtypes() {
  PyObject** next = dtypes;
  for (const char* name : {__CK_SCALAR_TYPES(PYTHON_NAME)}) {
    *next++ = PyObject_GetAttrString(SERVICE("torch"), name);
  }
  *next = NONE;
}
Object to_python(at::ScalarType type) { return borrow(dtypes[int(type)]); }

Object to_python(const at::Device& device) {
  static PyObject* known[130];
  const bool on_gpu = device.is_cuda() && (device.__on_gpu || !emulating());
  PyObject*& slot = known[on_gpu ? 2 + std::max<int>(device.index(), -1) : 0];
  if (!slot) {
    const std::string name = on_gpu ? device.str() : "cpu";
    slot = release(apply(SERVICE("Device"), {to_python(name)}));
  }
  return borrow(slot);
}

Object dtype_of(const at::TensorOptions& options) { return to_python(options.__dtype); }
Object device_of(const at::TensorOptions& options) {
  return options.__has_device ? to_python(options.__device) : Object();
}
Object pinned_of(const at::TensorOptions& options) {
  return options.__pinned && !emulating() ? from_bool(true) : Object();
}

static void expect(bool holds, const char* expected, const Object& given) {
  if (holds && !PyErr_Occurred()) return;
  PyErr_Clear();
  throw Mismatch{expected, given};
}

long long to_integer(const Object& object, long long lowest, long long highest) {
  const long long value = PyLong_AsLongLong(raw(object));
  expect(lowest <= value && value <= highest, "an integer in its type's range", object);
  return value;
}
unsigned long long to_unsigned(const Object& object, unsigned long long highest) {
  PyObject* const index = PyNumber_Index(raw(object));
  const unsigned long long value = index ? PyLong_AsUnsignedLongLong(own(index).pointer) : 0;
  expect(value <= highest, "an integer in its unsigned type's range", object);
  return value;
}
double to_real(const Object& object) {
  const double value = PyFloat_AsDouble(raw(object));
  expect(true, "a number", object);
  return value;
}
size_t length(const Object& items, long expected) {
  const ssize_t size = PySequence_Size(raw(items));
  expect(true, "a sequence", items);
  expect(expected < 0 || size == expected, "a sequence of another length", items);
  return size;
}
Object item(const Object& items, size_t index) {
  return own(PySequence_GetItem(raw(items), index));
}

bool from_python(const Object& object, As<bool>) { return !object.is_none() && to_real(object); }
std::string from_python(const Object& object, As<std::string>) {
  ssize_t size;
  const char* const text = PyUnicode_AsUTF8AndSize(raw(object), &size);
  expect(true, "a string", object);
  return std::string(text, size);
}

FromTorch::FromTorch() {
  if (frame) frame->from_torch = true;
}
FromTorch::~FromTorch() {
  if (frame) frame->from_torch = false;
}
at::Tensor from_python(const Object& object, As<at::Tensor>) {
  const bool trusted = frame && frame->from_torch;
  expect(trusted || PyObject_IsInstance(raw(object), SERVICE("Tensor")) > 0, "a tensor", object);
  return at::Tensor(object);
}
at::Scalar from_python(const Object& object, As<at::Scalar>) {
  if (PyObject_IsInstance(raw(object), SERVICE("Bool"))) return object.pointer == TRUE;
  if (PyObject_IsInstance(raw(object), SERVICE("Integral"))) {
    return to_integer(object, LLONG_MIN, LLONG_MAX);
  }
  return to_real(object);
}
at::ScalarType from_python(const Object& object, As<at::ScalarType>) {
  const auto found = std::find(dtypes, dtypes + int(at::ScalarType::Undefined), object.pointer);
  expect(*found != NONE, "one of the usual dtypes", object);
  return at::ScalarType(found - dtypes);
}
at::Device from_python(const Object& object, As<at::Device>) {
  at::Device device(from_python(own(PyObject_Str(raw(object))), As<std::string>()));
  device.__on_gpu = device.is_cuda();
  return device.is_cpu() && emulating() ? at::Device(at::kCUDA, 0) : device;
}

// An IntArrayRef does not own its numbers, and two calls of `sizes()` must give the same address.
// So each distinct list is stored once, for good.
at::IntArrayRef from_python(const Object& object, As<at::IntArrayRef>) {
  static auto& lists = *new std::set<std::vector<int64_t>>;
  return *lists.insert(from_python(object, As<std::vector<int64_t>>())).first;
}

}  // namespace __ck
