// Registers a "cuda" device with the CPU build of torch: its memory, its views and its current card.
// The arithmetic is in operators.py.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using std::optional;

// Autograd starts one thread per card, once, so this number can't change. Python shows as many as a test asks for.
constexpr DeviceIndex kCards = 4;
constexpr size_t kAlignment = 64;

struct Usage {
  int64_t allocated = 0, peak = 0;
};

thread_local DeviceIndex current_card = 0;
Usage usage[kCards];
int64_t capacity = INT64_MAX;
std::mutex usage_lock;

struct Allocation {
  void* data;
  int64_t bytes;
  DeviceIndex card;
};

struct CardAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    const auto bytes = static_cast<int64_t>(size);
    {
      std::lock_guard held(usage_lock);
      Usage& card = usage[current_card];
      TORCH_CHECK_WITH(OutOfMemoryError, card.allocated + bytes <= capacity, "CUDA out of memory. Tried to allocate ",
                       bytes, " bytes.");
      card.allocated += bytes;
      card.peak = std::max(card.peak, card.allocated);
    }
    void* data = std::aligned_alloc(kAlignment, (size / kAlignment + 1) * kAlignment);
    std::memset(data, 0xFF, size);  // NaN in every float type, so that reading unwritten memory shows.
    return {data, new Allocation{data, bytes, current_card}, release, Device(c10::kCUDA, current_card)};
  }

  static void release(void* context) {
    std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
    std::free(allocation->data);
    std::lock_guard held(usage_lock);
    usage[allocation->card].allocated -= allocation->bytes;
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} allocator;

// Work is done as it is issued, so each card has one stream and events are always complete.
struct CardGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kCards; }
  Device getDevice() const override { return {c10::kCUDA, current_card}; }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_card = device.has_index() ? device.index() : current_card;
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kCards, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    const Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
};

const c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

at::Tensor empty(c10::IntArrayRef shape, optional<c10::ScalarType> dtype, optional<c10::Layout>, optional<Device> device,
                 optional<bool>, optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(shape, &allocator, kCudaKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef shape, c10::IntArrayRef strides, optional<c10::ScalarType> dtype,
                         optional<c10::Layout>, optional<Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(shape, strides, &allocator, kCudaKeys, c10::dtype_or_default(dtype));
}

const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef shape, optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(tensor.device());
  return at::native::resize_(tensor, shape, format);
}

// A CPU tensor over the same bytes.
at::Tensor host_view(const at::Tensor& tensor) {
  auto keep_alive = [storage = tensor.storage()](void*) {};
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep_alive,
                       at::TensorOptions(tensor.dtype()), Device(c10::kCPU));
}

// FSDP frees a gathered weight by resizing its storage to nothing, and back before it gathers again.
void resize_storage(const at::Tensor& tensor, int64_t bytes) {
  c10::DeviceGuard guard(tensor.device());
  c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  c10::DataPtr data = allocator.allocate(bytes);
  std::memcpy(data.get(), storage->data(), std::min<size_t>(bytes, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
}

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, CardGuard);

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kCards; }
  DeviceIndex getCurrentDevice() const override { return current_card; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(kCPU); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  c10::SetAllocator(c10::kCUDA, &allocator);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
}

TORCH_LIBRARY(simulated_gpu, library) {
  library.def("host_view(Tensor tensor) -> Tensor", torch::dispatch(c10::DispatchKey::CUDA, host_view));
  library.def("resize_storage(Tensor tensor, int bytes) -> ()", torch::dispatch(c10::DispatchKey::CUDA, resize_storage));
}

extern "C" {
int get_card() { return current_card; }
void set_card(int card) { current_card = card; }
void set_capacity(int64_t bytes) { capacity = bytes; }
int64_t allocated_bytes(int card) { return usage[card].allocated; }
int64_t peak_bytes(int card) { return usage[card].peak; }
void reset_peak(int card) { usage[card].peak = usage[card].allocated; }
}
