// The table through which one launch covers many tensors. privkernels/ops/_gpu/table.py writes it.
#pragma once

#include "../common/halves.h"

namespace pk {

constexpr int kThreads = 256, kPerThread = 16, kBlockValues = kThreads * kPerThread;

// Rows of a tensor whose columns are up to four axes, fastest first; a size of 0 ends the list.
struct View {
  int64_t address, row_stride, sizes[3], strides[4];

  __device__ int64_t offset(int64_t col) const {
    int64_t result = 0;
    int axis = 0;
    for (; axis < 3 && sizes[axis]; ++axis) {
      result += col % sizes[axis] * strides[axis];
      col /= sizes[axis];
    }
    return result + col * strides[axis];
  }
};

struct Entry {
  int64_t first_block, width, position;
  View views[3];
};

// The entries follow it.
struct Header {
  Key key;
  double std, scale;
  int64_t bands;  // of `earlier` that are in use
  Band earlier[15];
  int64_t count;

  __device__ const Entry& entry_of(int64_t block) const {
    const Entry* entries = reinterpret_cast<const Entry*>(this + 1);
    int64_t low = 0, high = count;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (entries[middle].first_block <= block ? low : high) = middle;
    }
    return entries[low];
  }
};

static_assert(sizeof(Header) == 99 * 8 && sizeof(Entry) == 30 * 8);

// A thread's values lie in runs of Run columns, and neighbouring threads take neighbouring runs.
template <int Run>
__device__ int column_in_block(int value) {
  return (value / Run * kThreads + threadIdx.x) * Run + value % Run;
}

template <class S, int N>
struct alignas(N * sizeof(S) < 16 ? N * sizeof(S) : 16) Packet {
  S values[N];
};

// One row of one block's columns.
template <class S, int Run>
class Slice {
 public:
  __device__ Slice(const View& view, int64_t row, int64_t first, int64_t width)
      : view_(view),
        row_(reinterpret_cast<S*>(view.address) + row * view.row_stride),
        first_(first),
        width_(width) {}

  // Zero past the end.
  template <class T>
  __device__ void load(T (&values)[kPerThread]) const {
    if (packed()) {
#pragma unroll
      for (int i = 0; i < kPerThread; i += Run) {
        const Packet<S, Run> packet = inside(i) ? *packet_at(i) : Packet<S, Run>{};
#pragma unroll
        for (int k = 0; k < Run; ++k) values[i + k] = T(packet.values[k]);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int64_t col = first_ + column_in_block<Run>(i);
      values[i] = col < width_ ? T(row_[offset(col)]) : T(0);
    }
  }

  // Into the L2 cache. A block's own loads are too few to cover the latency of memory.
  __device__ void prefetch() const {
#ifdef __CUDA_ARCH__
    if (!packed()) return;
#pragma unroll
    for (int i = 0; i < kPerThread; i += Run) {
      if (inside(i)) asm volatile("prefetch.global.L2 [%0];" ::"l"(packet_at(i)));
    }
#endif
  }

  template <class T>
  __device__ void store(const T (&values)[kPerThread]) const {
    if (packed()) {
#pragma unroll
      for (int i = 0; i < kPerThread; i += Run) {
        Packet<S, Run> packet;
#pragma unroll
        for (int k = 0; k < Run; ++k) packet.values[k] = S(values[i + k]);
        if (inside(i)) *packet_at(i) = packet;
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int64_t col = first_ + column_in_block<Run>(i);
      if (col < width_) row_[offset(col)] = S(values[i]);
    }
  }

 private:
  __device__ bool packed() const {
    const bool contiguous = view_.sizes[0] == 0 && view_.strides[0] == 1;
    const bool whole_runs = first_ + kBlockValues <= width_ || width_ % Run == 0;
    return contiguous && whole_runs && reinterpret_cast<uintptr_t>(row_) % 16 == 0;
  }

  __device__ bool inside(int value) const { return first_ + column_in_block<Run>(value) < width_; }

  __device__ Packet<S, Run>* packet_at(int value) const {
    return reinterpret_cast<Packet<S, Run>*>(row_ + first_ + column_in_block<Run>(value));
  }

  __device__ int64_t offset(int64_t col) const {
    return view_.sizes[0] ? general_offset(view_, col) : col * view_.strides[0];
  }

  // Out of line: sixteen copies of its divisions would crowd out the common case.
  static __device__ __noinline__ int64_t general_offset(const View& view, int64_t col) {
    return view.offset(col);
  }

  const View& view_;
  S* row_;
  int64_t first_, width_;
};

}  // namespace pk
