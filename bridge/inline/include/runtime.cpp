// What the stand-in declares and does not define. This file has the two ways across: calls from
// Python, and launches and CUDA's other calls back into it.
#include "prelude.h"

#include <set>
#include <utility>

#include "python.h"
#include "runtime_objects.h"
#include "runtime_tensors.h"

namespace __ck {

Frame::Frame(bool has_kernels)
    : outer(frame), has_kernels(has_kernels), by_address(own(PyDict_New())),
      on_cpu(own(PyList_New(0))) {
  frame = this;
}
Frame::~Frame() { frame = outer; }

// Runs `body` for Python, and turns what it throws into a Python exception.
template <class Body> static PyObject* guarded(bool has_kernels, Body body) {
  Object raised;
  const auto error = [](const char* type, const std::string& message) {
    return service("error", {to_python(type), to_python(message)});
  };
  try {
    try {
      const Frame scope(has_kernels);
      return release(body());
    } catch (const c10::Error& thrown) {
      raised = thrown.raised.is_none() ? error(thrown.type, thrown.message) : thrown.raised;
    } catch (const std::exception& thrown) {
      raised = error("RuntimeError", thrown.what());
    } catch (const Mismatch& thrown) {
      raised = error("TypeError", text("the host code got a value that is not ", thrown.expected));
    } catch (...) {
      raised = error("RuntimeError", "the host code threw something that is no std::exception");
    }
  } catch (const c10::Error& interrupt) {
    raised = interrupt.raised;
  }
  PyErr_SetObject(own(PyObject_Type(raised.pointer)).pointer, raised.pointer);
  return nullptr;
}

struct Exported {
  std::string name;
  Function* function;
  bool has_kernels;
  PyMethodDef method;
};

struct Refused {
  size_t index;
  Mismatch mismatch;
};
void refuse(size_t index, const Mismatch& mismatch) { throw Refused{index, mismatch}; }
Object argument(PyObject* const* arguments, size_t index) { return borrow(arguments[index]); }
Held<at::Tensor>::Held(PyObject* const* arguments, size_t index)
    : value(converted<at::Tensor>(arguments, index)) {}

// Inside `emulate()`, a call with tensors on a GPU runs there, and so must allocate there.
struct OnTheGpu {
  OnTheGpu(PyObject* const* arguments, size_t count) {
    if (!emulating()) return;
    const Object all = sequence(count, true);
    for (size_t i = 0; i < count; ++i) set_item(all, i, borrow(arguments[i]));
    left = service("leave_emulator", {all}).pointer == TRUE;
  }
  ~OnTheGpu() {
    if (left) restore("return_to_emulator", {});
  }
  bool left = false;
};

// Under torch.compile, Dynamo would compile each Python function that host code calls back.
struct WithoutDynamo {
  const Object hook = apply(SERVICE("exchange_frame_hook"), {Object()});
  ~WithoutDynamo() {
    if (!hook.is_none()) apply(SERVICE("exchange_frame_hook"), {hook});
  }
};

static PyObject* enter(PyObject* self, PyObject* const* arguments, ssize_t count) {
  const Exported& target = *static_cast<Exported*>(PyLong_AsVoidPtr(self));
  const auto mismatch = [](const std::string& what, const std::string& expected, Object given) {
    return c10::Error("", what, service("mismatch", {to_python(what), to_python(expected), given}));
  };
  return guarded(target.has_kernels, [&] {
    if (size_t(count) != target.function->arity) {
      throw mismatch("the number of arguments of " + target.name + "()",
                     text(target.function->arity), from_integer(count));
    }
    const WithoutDynamo plain;
    const OnTheGpu placed(arguments, count);
    try {
      return target.function->call(arguments);
    } catch (const Refused& refused) {
      throw mismatch(text("argument ", refused.index + 1, " of ", target.name, "()"),
                     refused.mismatch.expected, refused.mismatch.given);
    }
  });
}

static std::vector<Kernel*> unclaimed;
Kernel::Kernel(const char* declaration) : declaration(declaration) { unclaimed.push_back(this); }

static Object to_python(dim3 size) {
  return size.y == 1 && size.z == 1 ? to_python(size.x) : tuple_of(size.x, size.y, size.z);
}

// Each argument goes into a multiple of 16 bytes, as in cupy_kernels/runtime/build.py.
void launch(const Kernel& kernel, const Config& config, const void* const* arguments,
            const size_t* sizes) {
  TORCH_CHECK(frame && kernel.launcher, "a kernel was launched before the extension was loaded");
  std::string bytes;
  for (; *sizes; ++sizes, ++arguments) {
    bytes.append(static_cast<const char*>(*arguments), *sizes).append(-*sizes % 16, 0);
  }
  apply(kernel.launcher, {to_python(config.grid), to_python(config.block),
                          to_python(config.shared), address(config.stream),
                          own(PyBytes_FromStringAndSize(bytes.data(), bytes.size())),
                          frame->by_address, frame->on_cpu});
}

unsigned short narrow(double value, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1, infinity = (2 * bias + 1) << fraction_bits;
  if (isnan(value)) return 0x7fff;
  const int exponent = std::clamp(ilogb(value), 1 - bias, bias + 1);
  // A fraction that rounds up to 2 carries into the exponent.
  const double bits = nearbyint(ldexp(fabs(value), fraction_bits - exponent)) +
                      ((exponent + bias - 1) << fraction_bits);
  return int(std::min<double>(bits, infinity)) | signbit(value) << 15;
}

float widen(unsigned short bits, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1, exponent = (bits & 0x7fff) >> fraction_bits;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const double size = exponent == 2 * bias + 1
      ? (fraction ? NAN : INFINITY)
      : ldexp(fraction + ((exponent > 0) << fraction_bits),
              std::max(exponent, 1) - bias - fraction_bits);
  return bits >> 15 ? -size : size;
}

}  // namespace __ck

void pybind11::module_::define(const char* name, Function* function,
                               std::initializer_list<object> extra) {
  Exported* const target = new Exported{name, function, frame->has_kernels};
  target->method = {target->name.c_str(), enter, METH_FASTCALL, nullptr};
  const Object callable =
      own(PyCMethod_New(&target->method, address(target).pointer, nullptr, nullptr));
  service("define", {module, callable, list_of(extra)});
}

static Object tensors() { return frame ? frame->by_address : own(PyDict_New()); }
static cudaError_t copy(void* to, const void* from, size_t bytes, cudaStream_t stream, bool waits) {
  return run("copy", {address(to), address(from), to_python(bytes), address(stream),
                      from_bool(waits), tensors()});
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return copy(to, from, bytes, nullptr, kind != cudaMemcpyDeviceToDevice);
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return copy(to, from, bytes, stream, false);
}
cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream) {
  return run("fill",
             {address(to), to_python(byte & 255), to_python(bytes), address(stream), tensors()});
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int index) {
  std::string name;
  *card = {};
  std::tie(name, card->major, card->minor, card->multiProcessorCount,
           card->maxThreadsPerMultiProcessor, card->l2CacheSize, card->sharedMemPerBlockOptin) =
      from_python(service("card", {to_python(index)}),
                  As<std::tuple<std::string, int, int, int, int, int, size_t>>());
  name.copy(card->name, sizeof(card->name) - 1);
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index) {
  const cudaDeviceProp& card = *c10::cuda::getDeviceProperties(index);
  const int values[] = {card.major,
                        card.minor,
                        card.multiProcessorCount,
                        card.maxThreadsPerMultiProcessor,
                        card.l2CacheSize,
                        int(card.sharedMemPerBlockOptin),
                        int(card.sharedMemPerBlock),
                        card.warpSize,
                        card.maxThreadsPerBlock,
                        card.maxGridSize[0],
                        card.maxGridSize[1],
                        card.maxGridSize[2]};
  *value = values[attribute];
  return cudaSuccess;
}
cudaDeviceProp* c10::cuda::getDeviceProperties(int index) {
  static std::map<int, cudaDeviceProp> cards;
  cudaGetDeviceProperties(&cards[index], index);
  return &cards[index];
}

void c10::OptionalDeviceGuard::set_index(int index) {
  if (index < 0) return;
  const int previous =
      to_integer(apply(SERVICE("exchange_device"), {to_python(index)}), 0, INT_MAX);
  if (before < 0 && previous != index) before = previous;
}
c10::OptionalDeviceGuard::~OptionalDeviceGuard() {
  if (before >= 0) restore("exchange_device", {to_python(before)});
}

extern "C" void __ck_start(PyObject* module) {
  Py_IncRef(services = module);
  find_dtypes();
}

// Gives each kernel of the library that was just opened its launcher, and fills the module.
extern "C" PyObject* __ck_load(void (*bind)(pybind11::module_&), PyObject* module,
                               PyObject* launcher_for, bool has_kernels) {
  return guarded(has_kernels, [&] {
    for (Kernel* kernel : std::exchange(unclaimed, {})) {
      kernel->launcher = release(apply(launcher_for, {to_python(kernel->declaration)}));
    }
    pybind11::module_ target{borrow(module)};
    if (bind) bind(target);
    return Object();
  });
}
