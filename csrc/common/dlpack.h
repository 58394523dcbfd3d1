// The part of DLPack's C exchange interface (major version 1) that the bindings use. Through it
// they read a torch tensor's address, shape and dtype without linking to libtorch.
#pragma once

#include <cstdint>

namespace fastmlr::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr const char* kCapsuleName = "dlpack_exchange_api";

enum class DeviceType : int32_t { cpu = 1, cuda = 2 };
enum class Kind : uint8_t { signed_integer = 0, unsigned_integer = 1, real = 2, bfloat = 4 };

struct Device {
  DeviceType type;
  int32_t index;

  bool operator==(const Device&) const = default;
};

struct DataType {
  Kind kind;
  uint8_t bits;
  uint16_t lanes = 1;

  bool operator==(const DataType&) const = default;
};

struct Tensor {
  void* data;
  Device device;
  int32_t rank;
  DataType dtype;
  const int64_t *shape, *strides;  // strides count elements
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major_version, minor_version;
  const ExchangeApi* older;
  void (*unused[3])();  // allocation, and the two conversions that pass ownership
  // Fills in a view that lasts as long as the tensor is unchanged. Returns 0, or sets a Python
  // error.
  int (*view)(void* python_tensor, Tensor* view);
};

}  // namespace fastmlr::dlpack
