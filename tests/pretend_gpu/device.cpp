// The CUDA dispatch key for a CPU build of torch. Each operator relabels its tensors as CPU ones, runs the CPU kernel,
// and labels its inputs and outputs as CUDA ones again. No data is copied.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/library.h>

#include <mutex>
#include <set>

// cuda.py reads and writes these.
extern "C" {
long allocated_bytes = 0, peak_bytes = 0, limit_bytes = 0, device_count = 1, current_device = 0;
}

namespace {

using Tensors = std::vector<at::Tensor>;

c10::Device gpu() { return {c10::kCUDA, static_cast<c10::DeviceIndex>(current_device)}; }

// Host memory that counts as the GPU's until it is freed, or that counts as pinned.
struct Allocation {
  c10::DataPtr memory;
  long gpu_bytes;
};
std::mutex bookkeeping;
std::set<const void*> pinned;

void free_allocation(void* context) {
  std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
  std::lock_guard lock(bookkeeping);
  allocated_bytes -= allocation->gpu_bytes;
  pinned.erase(allocation->memory.get());
}

c10::DataPtr tracked(c10::DataPtr memory, long gpu_bytes, c10::Device device) {
  void* address = memory.get();
  std::lock_guard lock(bookkeeping);
  allocated_bytes += gpu_bytes;
  peak_bytes = std::max(peak_bytes, allocated_bytes);
  if (device.is_cpu()) pinned.insert(address);
  return {address, new Allocation{std::move(memory), gpu_bytes}, free_allocation, device};
}

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override { return tracked(c10::GetCPUAllocator()->allocate(bytes), 0, c10::kCPU); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return gpu(); }
  c10::Device exchangeDevice(c10::Device) const override { return gpu(); }
  c10::Stream getDefaultStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, gpu()); }
  c10::Stream getStream(c10::Device device) const noexcept override { return getDefaultStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
};

// Opens TensorImpl's protected members.
struct Relabelling : c10::TensorImpl {
  void move_to(c10::Device device) {
    _change_backend_component_keys(device);
    device_opt_ = device;
  }
};

void relabel(const Tensors& tensors, c10::Device device) {
  for (const auto& tensor : tensors) {
    static_cast<Relabelling*>(tensor.unsafeGetTensorImpl())->move_to(device);
    auto* storage = tensor.storage().unsafeGetStorageImpl();
    auto& memory = storage->_mutable_data_ptr_no_checks();
    if (device.is_cuda() && memory.get_deleter() != free_allocation) {
      memory = tracked(std::move(memory), storage->nbytes(), device);
    }
    memory.unsafe_set_device(device);
  }
}

void collect(const c10::IValue& value, Tensors& tensors) {
  if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
  if (value.isList()) {
    for (const auto& item : value.toListRef()) collect(item, tensors);
  }
}

void run_on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> may_mix_devices{"aten::copy_", "aten::index", "aten::_index_put_impl_"};
  const auto& schema = op.schema();

  Tensors inputs, on_gpu, on_host;
  for (auto argument = stack->end() - schema.arguments().size(); argument != stack->end(); ++argument) {
    if (argument->isDevice()) {
      auto device = argument->toDevice();
      TORCH_CHECK(!device.is_cuda() || !device.has_index() || device == gpu(), "This process has ", gpu(), ", not ", device);
      *argument = c10::Device(c10::kCPU);
    }
    collect(*argument, inputs);
  }
  for (const auto& tensor : inputs) {
    TORCH_CHECK(tensor.is_cuda() || tensor.dim() == 0 || may_mix_devices.contains(schema.name()),
                "Expected all tensors to be on the same device, in ", schema.name());
    (tensor.is_cuda() ? on_gpu : on_host).push_back(tensor);
  }

  relabel(on_gpu, c10::kCPU);
  try {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  } catch (...) {
    relabel(on_gpu, gpu());
    throw;
  }

  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result) {
    // A collective must be done with its tensors before they change their label.
    if (result->isCustomClass()) result->toCustomClass<c10d::Work>()->wait();
    collect(*result, on_gpu);
  }
  for (const auto& kept : on_host) std::erase_if(on_gpu, [&](const auto& tensor) { return tensor.is_same(kept); });
  const long before = allocated_bytes;
  relabel(on_gpu, gpu());
  TORCH_CHECK_WITH(OutOfMemoryError, allocated_bytes <= std::max(before, limit_bytes), "CUDA out of memory.");
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return gpu().index(); }
  bool isPinnedPtr(const void* address) const override {
    std::lock_guard lock(bookkeeping);
    return pinned.contains(address);
  }
  Allocator* getPinnedMemoryAllocator() const override {
    static PinnedAllocator allocator;
    return &allocator;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" void register_operators() {
  // torch warns that the collectives' CUDA kernels are replaced.
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const std::string space : {"aten", "c10d"}) {
    // Never freed: the registrations last as long as their library.
    auto* library = new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::CUDA, __FILE__, __LINE__);
    for (const auto& name : dispatcher.getAllOpNames()) {
      auto op = dispatcher.findSchema(name);
      if (!op || !name.name.starts_with(space + "::")) continue;
      // copy_ has one kernel for all devices, which would look for a CUDA copy.
      if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || toString(name) == "aten::copy_") {
        library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_the_cpu>());
      }
    }
  }
}
