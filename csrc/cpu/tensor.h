// A borrowed tensor: all that the kernels know of torch.
#pragma once

#include <cstdint>
#include <vector>

namespace pk {

enum class DType { kFloat32, kFloat64, kFloat16, kBFloat16, kInt64 };

struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape, strides;  // strides count elements

  // For tensors that the caller made contiguous, with this element type.
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

using Tensors = std::vector<Tensor>;

}  // namespace pk
