// The fastest that this build can read memory and multiply.
#include "kernels.h"
#include "parallel.h"

namespace pk {
namespace {

// Keeps the compiler from dropping the work.
void use(float value) { [[maybe_unused]] volatile float sink = value; }

}  // namespace

double read_ceiling(const Tensor& values, int threads) {
  constexpr int kStreams = 4;
  const int64_t rows = values.shape[0] / kStreams * kStreams, stride = values.shape[1];
  const int64_t length = stride / kLanes<float> * kLanes<float>;
  parallel_for(rows / kStreams, INFINITY, threads, [&](int64_t task) {
    const float* first = values.as<float>() + task * kStreams * stride;
    Vec<float> totals[kStreams] = {};
    for (int64_t i = 0; i < length; i += kLanes<float>) {
      PK_UNROLL for (int s = 0; s < kStreams; ++s) totals[s] += load(first + s * stride + i);
    }
    for (const auto& total : totals) use(sum(total));
  });
  return double(rows) * length * sizeof(float);
}

double fma_ceiling(int64_t rounds, int threads) {
  constexpr int kChains = 12;
  parallel_for(threads, INFINITY, threads, [&](int64_t task) {
    Vec<float> chains[kChains];
    for (int c = 0; c < kChains; ++c) chains[c] = splat(float(task + c));
    for (int64_t round = 0; round < rounds; ++round) {
      PK_UNROLL for (auto& chain : chains) chain = chain * 0.5f + 1.5f;
    }
    PK_UNROLL for (const auto& chain : chains) use(sum(chain));
  });
  return 2.0 * kChains * kLanes<float> * rounds * threads;
}

}  // namespace pk
