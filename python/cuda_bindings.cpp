#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "../csrc/cuda/launch.h"

namespace py = pybind11;

PYBIND11_MODULE(_cuda, m) {
  m.def("row_sums", &pk::launch_row_sums, py::call_guard<py::gil_scoped_release>());
  m.def("noised_sums", &pk::launch_noised_sums, py::call_guard<py::gil_scoped_release>());
#ifdef PK_CUDA_ON_HOST
  m.attr("device_type") = "cpu";
#else
  m.attr("device_type") = "cuda";
#endif
}
