// The only C++ that knows Python. It links no torch: tensors are read through DLPack.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <string>

#include "../csrc/cpu/kernels.h"
#include "dlpack.h"

namespace py = pybind11;

namespace {

// Looked up once, and alive as long as torch is.
const dlpack::Exchange* exchange;
PyTypeObject* tensor_type;

pk::DType dtype_of(const dlpack::Tensor& t) {
  if (t.code == dlpack::kFloat && t.bits == 32) return pk::DType::kFloat32;
  if (t.code == dlpack::kFloat && t.bits == 64) return pk::DType::kFloat64;
  if (t.code == dlpack::kFloat && t.bits == 16) return pk::DType::kFloat16;
  if (t.code == dlpack::kBFloat && t.bits == 16) return pk::DType::kBFloat16;
  if (t.code == dlpack::kInt && t.bits == 64) return pk::DType::kInt64;
  throw py::type_error("unsupported dtype");
}

pk::Tensor borrow(py::handle source) {
  if (!PyObject_TypeCheck(source.ptr(), tensor_type)) throw py::type_error("expected a tensor");
  dlpack::Tensor t;
  if (exchange->describe(source.ptr(), &t)) throw py::error_already_set();
  return {t.data + t.byte_offset,
          dtype_of(t),
          {t.shape, t.shape + t.ndim},
          {t.strides, t.strides + t.ndim}};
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
struct type_caster<pk::Band> {
  PYBIND11_TYPE_CASTER(pk::Band, const_name("tuple[Tensor, float]"));
  bool load(handle source, bool) {
    std::tie(value.key, value.weight) = source.cast<std::pair<pk::Key, double>>();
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
  const py::object tensor = py::module_::import("torch").attr("Tensor");
  tensor_type = reinterpret_cast<PyTypeObject*>(tensor.ptr());
  exchange = tensor.attr("__dlpack_c_exchange_api__").cast<py::capsule>();
  if (exchange->major_version != dlpack::kMajorVersion || !exchange->describe)
    throw py::import_error("privkernels needs a torch that speaks DLPack 1");

  m.def("instruction_sets", &instruction_sets);
#define PK_KERNEL(name) m.def(#name, &pk::name, py::call_guard<py::gil_scoped_release>())
  PK_KERNEL(keystream);
  PK_KERNEL(dropout_mask);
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
  PK_KERNEL(power_cmi);
  PK_KERNEL(covariance);
  PK_KERNEL(centred);
  PK_KERNEL(label_covariance);
  PK_KERNEL(read_ceiling);
  PK_KERNEL(fma_ceiling);
}
