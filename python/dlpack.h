// The parts of DLPack 1's C exchange interface that the bindings use. Through it torch describes a
// tensor without making a Python object for each attribute.
#pragma once

#include <cstdint>

namespace dlpack {

constexpr uint32_t kMajorVersion = 1;
enum Code : uint8_t { kInt = 0, kFloat = 2, kBFloat = 4 };

struct Tensor {
  char* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major_version, minor_version;
  void *earlier_version, *allocate, *export_owned, *import_owned;
  int (*describe)(void* object, Tensor* out);  // nonzero with a Python exception set
};

}  // namespace dlpack
