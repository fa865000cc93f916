// The kernels that memory bandwidth limits. None uses atomics, so every sum has a fixed order.
#pragma once

#include <type_traits>

#include "../common/gaussian.h"
#include "table.cuh"

namespace pk {

template <class S>
using ComputeType = std::conditional_t<std::is_same_v<S, double>, double, float>;

constexpr int kAhead = 2;  // rows

// The result is thread 0's.
inline __device__ double block_sum(double value) {
  __shared__ double warps[kThreads / 32];
  for (int step = 16; step; step /= 2) value += __shfl_down_sync(0xffffffff, value, step);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / 32; ++warp) value += warps[warp];
  }
  __syncthreads();
  return value;
}

// partial[row, block] = the block's part of a sum over view 0's row x: of (x * scale)^2, or with
// Ratios of d (d + 2e), where d = seed - x and e = noisy - seed come from views 1 and 2.
template <class S, class Seed, class Noisy, bool Ratios>
__global__ void __launch_bounds__(kThreads, Ratios || sizeof(S) == 8 ? 2 : 4)
    row_sums(const Header* table, int64_t rows, double* partial) {
  constexpr int kRun = 16 / sizeof(S);
  const Entry& entry = table->entry_of(blockIdx.x);
  const int64_t first = (blockIdx.x - entry.first_block) * kBlockValues;
  ComputeType<S> seed[kPerThread], noisy[kPerThread], x[kPerThread];
  if constexpr (Ratios) {
    Slice<Seed, kRun>(entry.views[1], 0, first, entry.width).load(seed);
    Slice<Noisy, kRun>(entry.views[2], 0, first, entry.width).load(noisy);
  }
  for (int64_t row = blockIdx.y; row < rows; row += gridDim.y) {
    Slice<S, kRun>(entry.views[0], row, first, entry.width).load(x);
    if (const int64_t next = row + kAhead * gridDim.y; next < rows) {
      Slice<S, kRun>(entry.views[0], next, first, entry.width).prefetch();
    }
    double total = 0;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if constexpr (Ratios) {
        const double gap = double(seed[i]) - x[i];
        total += gap * (gap + 2 * (double(noisy[i]) - seed[i]));
      } else {
        total += (x[i] * table->scale) * (x[i] * table->scale);
      }
    }
    total = block_sum(total);
    if (threadIdx.x == 0) partial[row * gridDim.x + blockIdx.x] = total;
  }
}

// The two factors of a block's noise from `position` on. Each thread makes one ChaCha20 block,
// whose values are spread over its group, so they change hands in shared memory.
inline __device__ void draw(const Key& key, int64_t position, float std, float* radii,
                            float* directions) {
  const uint64_t first = position / kGroupValues * kGroupBlocks;
  const int blocks = kThreads + (position % kGroupValues ? kGroupBlocks : 0);
  for (int i = threadIdx.x; i < blocks; i += kThreads) {
    uint32_t words[16];
    chacha20<ScalarLanes>(key, uint32_t(first + i), uint32_t((first + i) >> 32), words);
#pragma unroll
    for (int w = 0; w < 16; w += 2) {
      float exponent = gaussian_exponent<ScalarLanes>(words[w], words[w + 1]);
      if (in_tail(words[w])) exponent = tail_exponent(key, first + i, w);
      const int at = i / kGroupBlocks * kGroupValues + w * kGroupBlocks + i % kGroupBlocks;
      gaussian_pair<ScalarLanes>(exponent, words[w + 1], std, radii[at], directions[at],
                                 directions[at + kGroupBlocks]);
      radii[at + kGroupBlocks] = radii[at];
    }
  }
  __syncthreads();
}

// Adds the earlier bands' noise and then the key's, and rounds to the grid.
template <int Run, class T>
__device__ void add_noise(T (&total)[kPerThread], const Header& table, int64_t position) {
  __shared__ float radii[kBlockValues + kGroupValues], directions[kBlockValues + kGroupValues];
  const int skip = position % kGroupValues;
  float past[kPerThread] = {};
  for (int band = 0; band < table.bands; ++band) {
    const Band& earlier = table.earlier[band];
    draw(earlier.key, position, table.std * earlier.weight, radii, directions);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int at = skip + column_in_block<Run>(i);
      past[i] += radii[at] * directions[at];
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) total[i] += past[i];
  draw(table.key, position, table.std, radii, directions);
  const Grid<T> grid(table.std);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int at = skip + column_in_block<Run>(i);
    total[i] = grid.noised(total[i], radii[at], directions[at]);
  }
}

// view 1 = (the sum of factors[row] * view 0's row + noise, rounded to the grid) * scale. No
// factors means ones.
template <class S, class Out>
__global__ void __launch_bounds__(kThreads, 2)
    noised_sums(const Header* table, int64_t rows, const double* factors) {
  using T = ComputeType<S>;
  constexpr int kRun = 16 / sizeof(S);
  const Entry& entry = table->entry_of(blockIdx.x);
  const int64_t first = (blockIdx.x - entry.first_block) * kBlockValues;
  T total[kPerThread] = {}, x[kPerThread];
  for (int64_t row = 0; row < rows; ++row) {
    const T factor = factors ? factors[row] : 1;
    if (factor == 0) continue;  // 0 * NaN would poison the sum
    Slice<S, kRun>(entry.views[0], row, first, entry.width).load(x);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) total[i] += factor * x[i];
  }
  if (table->std != 0) add_noise<kRun>(total, *table, entry.position + first);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) total[i] *= T(table->scale);
  Slice<Out, kRun>(entry.views[1], 0, first, entry.width).store(total);
}

}  // namespace pk
