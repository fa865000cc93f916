// The only C++ that knows Python. It links no torch: tensors are read through their attributes.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <string>

#include "../csrc/cpu/kernels.h"

namespace py = pybind11;

namespace {

// Looked up once and never freed, since the interpreter may be gone when statics are destroyed.
struct Names {
  py::str data_ptr{"data_ptr"}, dtype{"dtype"}, shape{"shape"}, stride{"stride"};
  std::vector<std::pair<py::object, pk::DType>> dtypes;
}* names;

pk::Tensor borrow(py::handle source) {
  pk::Tensor tensor;
  const py::object dtype = source.attr(names->dtype);
  const auto known = std::find_if(names->dtypes.begin(), names->dtypes.end(),
                                  [&](const auto& entry) { return entry.first.is(dtype); });
  if (known == names->dtypes.end()) throw py::type_error("unsupported dtype");
  tensor.dtype = known->second;
  tensor.shape = source.attr(names->shape).cast<std::vector<int64_t>>();
  tensor.strides = source.attr(names->stride)().cast<std::vector<int64_t>>();
  tensor.data = reinterpret_cast<void*>(source.attr(names->data_ptr)().cast<uintptr_t>());
  return tensor;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets{"baseline"};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
    sets.push_back("avx512");
  }
#endif
  return sets;
}

}  // namespace

namespace pybind11::detail {

template <>
struct type_caster<pk::Tensor> {
  PYBIND11_TYPE_CASTER(pk::Tensor, const_name("Tensor"));
  bool load(handle source, bool) {
    value = borrow(source);
    return true;
  }
};

// A contiguous int64 tensor: four words of key, then the nonce.
template <>
struct type_caster<pk::Key> {
  PYBIND11_TYPE_CASTER(pk::Key, const_name("Tensor"));
  bool load(handle source, bool) {
    std::memcpy(&value, borrow(source).data, sizeof(value));
    return true;
  }
};

template <>
struct type_caster<pk::ConvGeometry> {
  PYBIND11_TYPE_CASTER(pk::ConvGeometry, const_name("ConvGeometry"));
  bool load(handle source, bool) {
    using Sizes = std::vector<int64_t>;
    std::tie(value.kernel, value.stride, value.padding, value.dilation, value.groups) =
        source.cast<std::tuple<Sizes, Sizes, Sizes, Sizes, int64_t>>();
    return true;
  }
};

template <>
struct type_caster<pk::CmiInputs> {
  PYBIND11_TYPE_CASTER(pk::CmiInputs, const_name("CmiInputs"));
  bool load(handle source, bool) {
    using pk::Tensor;
    std::tie(value.logits, value.labels, value.powers, value.log_centroids) =
        source.cast<std::tuple<Tensor, Tensor, Tensor, std::optional<Tensor>>>();
    return true;
  }
};

}  // namespace pybind11::detail

PYBIND11_MODULE(_cpu, m) {
  const py::module_ torch = py::module_::import("torch");
  names = new Names;
  names->dtypes = {{torch.attr("float32"), pk::DType::kFloat32},
                   {torch.attr("float64"), pk::DType::kFloat64},
                   {torch.attr("float16"), pk::DType::kFloat16},
                   {torch.attr("bfloat16"), pk::DType::kBFloat16},
                   {torch.attr("int64"), pk::DType::kInt64}};

  m.def("instruction_sets", &instruction_sets);
#define PK_KERNEL(name) m.def(#name, &pk::name, py::call_guard<py::gil_scoped_release>())
  PK_KERNEL(keystream);
  PK_KERNEL(add_noise);
  PK_KERNEL(clip_and_noise);
  PK_KERNEL(weighted_sums);
  PK_KERNEL(sq_norms);
  PK_KERNEL(outer_sq_norms);
  PK_KERNEL(outer_sums);
  PK_KERNEL(token_sums);
  PK_KERNEL(conv_grads);
  PK_KERNEL(conv_sq_norm);
  PK_KERNEL(embedding_sq_norm);
  PK_KERNEL(layer_norm_grads);
  PK_KERNEL(group_norm_grads);
  PK_KERNEL(pairwise_sqdist);
  PK_KERNEL(log_ratios);
  PK_KERNEL(count_similar);
  PK_KERNEL(centred_grams);
  PK_KERNEL(gram_products);
  PK_KERNEL(cmi_forward);
  PK_KERNEL(cmi_backward);
  PK_KERNEL(covariance);
  PK_KERNEL(centred);
  PK_KERNEL(label_covariance);
  PK_KERNEL(read_ceiling);
  PK_KERNEL(fma_ceiling);
}
