#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "launch.h"
#include "streaming.cuh"

namespace pk {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("privkernels' CUDA kernels failed: ") +
                           cudaGetErrorString(status) +
                           " (PRIVKERNELS_BACKEND=triton avoids them)");
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    check(cudaGetDevice(&previous_));
    switched_ = device != previous_;
    if (switched_) check(cudaSetDevice(device));
  }
  ~DeviceGuard() {
    if (switched_) cudaSetDevice(previous_);
  }

 private:
  int previous_;
  bool switched_;
};

template <class... Args>
void launch(void (*kernel)(const Header*, Args...), dim3 grid, uintptr_t stream, uintptr_t table,
            Args... args) {
  const Header* header = reinterpret_cast<const Header*>(table);
#ifdef __CUDACC__
  kernel<<<grid, kThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(header, args...);
#else
  run_on_host(grid, kThreads, stream, [&] { kernel(header, args...); });  // see tests/gpu/host
#endif
  check(cudaGetLastError());
}

template <class Body>
void with_dtype(int code, Body body) {
  code == 0   ? body(float{})
  : code == 1 ? body(double{})
  : code == 2 ? body(Float16{})
              : body(BFloat16{});
}

// The other views hold view 0's type or its compute type; Python sees to that.
template <class S, class Body>
void with_companion(bool same, Body body) {
  same ? body(S{}) : body(ComputeType<S>{});
}

}  // namespace

void launch_row_sums(int device, uintptr_t stream, uintptr_t table, int64_t blocks, int64_t rows,
                     const std::vector<int>& dtypes, uintptr_t partial) {
  const DeviceGuard guard(device);
  // 32 rows share a block's reads of the seed, if that leaves enough blocks to fill the chip.
  const int64_t bands = std::max((rows + 31) / 32, std::min(rows, 2048 / blocks));
  const dim3 grid(blocks, std::min<int64_t>(bands, 65535));
  double* out = reinterpret_cast<double*>(partial);
  with_dtype(dtypes[0], [&](auto x) {
    using S = decltype(x);
    if (dtypes.size() == 1) return launch(row_sums<S, S, S, false>, grid, stream, table, rows, out);
    with_companion<S>(dtypes[1] == dtypes[0], [&](auto seed) {
      with_companion<S>(dtypes[2] == dtypes[0], [&](auto noisy) {
        launch(row_sums<S, decltype(seed), decltype(noisy), true>, grid, stream, table, rows, out);
      });
    });
  });
}

void launch_noised_sums(int device, uintptr_t stream, uintptr_t table, int64_t blocks, int64_t rows,
                        const std::vector<int>& dtypes, uintptr_t factors) {
  const DeviceGuard guard(device);
  with_dtype(dtypes[0], [&](auto x) {
    using S = decltype(x);
    with_companion<S>(dtypes[1] == dtypes[0], [&](auto out) {
      launch(noised_sums<S, decltype(out)>, dim3(blocks), stream, table, rows,
             reinterpret_cast<const double*>(factors));
    });
  });
}

}  // namespace pk
