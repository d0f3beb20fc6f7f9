// Launches, and the part of CUDA's runtime API that goes with them. A failure raises at once, so
// every status is cudaSuccess. The null stream is torch's current one.
#pragma once

using cudaStream_t = struct CUstream_st*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation };
using cudaError = cudaError_t;

namespace __ck {

// What stood between <<< and >>>. Each kernel's stub takes it as its first argument.
struct Config {
  explicit Config(dim3 grid, dim3 block, size_t shared = 0, cudaStream_t stream = nullptr)
      : grid(grid), block(block), shared(shared), stream(stream) {}
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};

// A kernel, or one instance of a template. Each adds itself to a list as its library is loaded.
struct Kernel {
  explicit Kernel(const char* declaration);
  const char* declaration;
  _object* launcher = nullptr;
};
template <class Stub> __attribute__((visibility("hidden"))) inline Kernel kernel{Stub::name()};

void launch(const Kernel&, const Config&, const void* const* arguments, const size_t* sizes);
template <class... Arguments>
void pass(const Kernel& kernel, const Config& config, Arguments... arguments) {
  const void* const addresses[] = {&arguments..., nullptr};
  const size_t sizes[] = {sizeof(Arguments)..., 0};
  launch(kernel, config, addresses, sizes);
}

inline Object address(const void* pointer) { return from_unsigned(uintptr_t(pointer)); }
inline cudaError_t run(const char* name, std::initializer_list<Object> arguments) {
  service(name, arguments);
  return cudaSuccess;
}
long long number(const char* name, std::initializer_list<Object> arguments);

}  // namespace __ck

// The body of a stub. Under -fno-pretty-templates the name has the template's arguments.
#define __CK_LAUNCH(...)                                                    \
  static constexpr const char* __name = __PRETTY_FUNCTION__;                \
  struct __Stub { static const char* name() { return __name; } };           \
  ::__ck::pass(::__ck::kernel<__Stub>, __VA_ARGS__);

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t status) { return status ? "error" : "no error"; }
inline const char* cudaGetErrorName(cudaError_t status) { return status ? "error" : "cudaSuccess"; }
#define C10_CUDA_CHECK(...) TORCH_CHECK((__VA_ARGS__) == cudaSuccess, "CUDA error: " #__VA_ARGS__)
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() ((void)0)

inline cudaError_t cudaDeviceSynchronize() { return __ck::run("synchronize", {}); }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }
inline cudaError_t cudaSetDevice(int index) {
  return __ck::run("exchange_device", {__ck::to_python(index)});
}
inline cudaError_t cudaGetDevice(int* index) {
  *index = __ck::number("exchange_device", {__ck::to_python(-1)});
  return cudaSuccess;
}

enum cudaMemcpyKind {
  cudaMemcpyHostToHost, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault,
};
template <class T> cudaError_t cudaMalloc(T** pointer, size_t bytes) {
  *pointer = reinterpret_cast<T*>(__ck::number("allocate", {__ck::from_unsigned(bytes)}));
  return cudaSuccess;
}
template <class T> cudaError_t cudaMallocAsync(T** pointer, size_t bytes, cudaStream_t) {
  return cudaMalloc(pointer, bytes);
}
inline cudaError_t cudaFree(void* pointer) { return __ck::run("free", {__ck::address(pointer)}); }
inline cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t = nullptr);
cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t = nullptr);
inline cudaError_t cudaMemset(void* to, int byte, size_t bytes) {
  return cudaMemsetAsync(to, byte, bytes);
}

// A launch opts in to the shared memory that it asks for, and the rest are hints.
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize, cudaFuncAttributePreferredSharedMemoryCarveout,
};
enum { cudaSharedmemCarveoutMaxL1 = 0, cudaSharedmemCarveoutMaxShared = 100 };
enum cudaFuncCache { cudaFuncCachePreferNone, cudaFuncCachePreferShared, cudaFuncCachePreferL1 };
template <class Stub> cudaError_t cudaFuncSetAttribute(Stub, cudaFuncAttribute, int) { return {}; }
template <class Stub> cudaError_t cudaFuncSetCacheConfig(Stub, cudaFuncCache) { return {}; }

struct cudaDeviceProp {
  char name[256];
  int major, minor, multiProcessorCount, maxThreadsPerMultiProcessor, l2CacheSize;
  size_t sharedMemPerBlockOptin, sharedMemPerBlock = 48 * 1024;
  int warpSize = 32, maxThreadsPerBlock = 1024, regsPerBlock = 65536;
  int maxThreadsDim[3] = {1024, 1024, 64}, maxGridSize[3] = {INT_MAX, 65535, 65535};
};
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount, cudaDevAttrMaxThreadsPerMultiProcessor, cudaDevAttrL2CacheSize,
  cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaDevAttrMaxSharedMemoryPerBlock, cudaDevAttrWarpSize,
  cudaDevAttrMaxThreadsPerBlock, cudaDevAttrMaxGridDimX, cudaDevAttrMaxGridDimY,
  cudaDevAttrMaxGridDimZ,
};
cudaError_t cudaGetDeviceProperties(cudaDeviceProp*, int index);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int index);

namespace c10 {

class OptionalDeviceGuard {
public:
  OptionalDeviceGuard() = default;
  OptionalDeviceGuard(const OptionalDeviceGuard&) = delete;
  explicit OptionalDeviceGuard(Device device) { set_device(device); }
  explicit OptionalDeviceGuard(int index) { set_index(index); }
  ~OptionalDeviceGuard();
  void set_device(Device device) { set_index(device.is_cuda() ? device.index() : -1); }
  void set_index(int index);

private:
  int before = -1;
};
using DeviceGuard = OptionalDeviceGuard;

namespace cuda {

using CUDAGuard = DeviceGuard;
using OptionalCUDAGuard = DeviceGuard;

struct CUDAStream {
  operator cudaStream_t() const { return nullptr; }
  cudaStream_t stream() const { return nullptr; }
  void synchronize() const { cudaDeviceSynchronize(); }
};
inline CUDAStream getCurrentCUDAStream(int = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(int = -1) { return {}; }
inline int current_device() { return __ck::number("exchange_device", {__ck::to_python(-1)}); }
inline void synchronize(int = -1) { cudaDeviceSynchronize(); }
inline void device_synchronize() { cudaDeviceSynchronize(); }
inline bool is_available() { return __ck::number("has_gpu", {}); }
inline int warp_size() { return 32; }
cudaDeviceProp* getDeviceProperties(int index);
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(-1); }

}  // namespace cuda
}  // namespace c10
