// Weighted sums of the examples' left^T right. Both operands run along the tokens, so a tile is a
// sum of outer products: nothing is transposed, and the factors are applied while packing.
#include <tuple>

#include "kernels.h"
#include "products.h"

namespace pk {
namespace {

// A tile's accumulators leave four registers for the operands.
constexpr int kVectors = PK_VECTOR_BYTES == 64 ? 3 : 2, kHeight = PK_VECTOR_BYTES == 64 ? 8 : 6;
template <class T>
constexpr int kSpan = kVectors * kLanes<T>;

// A strip of the right operand stays in L1, and a block's operands and sums in L2.
constexpr int64_t kTokens = 128, kBlock = 384;

// Fetching the tile of `out` is hidden behind its products, so the sums need no copy of their own.
template <class T>
PK_INLINE void outer_tile(const T* left, const T* right, int64_t tokens, T* out, int64_t stride,
                          bool adds) {
  constexpr int W = kLanes<T>;
  Vec<T> total[kHeight][kVectors] = {};
  PK_UNROLL for (int i = 0; i < kHeight; ++i) {
    PK_UNROLL for (int j = 0; j < kVectors; ++j) __builtin_prefetch(out + i * stride + j * W, 1);
  }
  for (int64_t k = 0; k < tokens; ++k, left += kHeight, right += kSpan<T>) {
    Vec<T> values[kVectors];
    PK_UNROLL for (int j = 0; j < kVectors; ++j) values[j] = load(right + j * W);
    PK_UNROLL for (int i = 0; i < kHeight; ++i) {
      const Vec<T> value = splat(left[i]);
      PK_UNROLL for (int j = 0; j < kVectors; ++j) total[i][j] += value * values[j];
    }
  }
  PK_UNROLL for (int i = 0; i < kHeight; ++i) {
    PK_UNROLL for (int j = 0; j < kVectors; ++j) {
      T* to = out + i * stride + j * W;
      store(to, adds ? load(to) + total[i][j] : total[i][j]);
    }
  }
}

// The same for the `height` by `width` corner of a tile.
template <class T>
void partial_tile(const T* left, const T* right, int64_t tokens, T* out, int64_t stride, bool adds,
                  int64_t height, int64_t width) {
  alignas(64) T tile[kHeight][kSpan<T>];
  outer_tile(left, right, tokens, tile[0], kSpan<T>, false);
  for (int64_t i = 0; i < height; ++i, out += stride) {
    for (int64_t j = 0; j < width; ++j) out[j] = adds ? out[j] + tile[i][j] : tile[i][j];
  }
}

// Deals one token's values out to strips of Width, which lie kTokens tokens apart.
template <int Width, class T>
PK_INLINE void pack(const T* __restrict from, int64_t count, T factor, T* __restrict to) {
  for (; count >= Width; count -= Width, from += Width, to += kTokens * Width) {
    for (int i = 0; i < Width; ++i) to[i] = factor * from[i];
  }
  for (int i = 0; count && i < Width; ++i) to[i] = i < count ? factor * from[i] : 0;
}

struct Job {
  size_t pair;
  Range rows, cols;
};

template <class T>
void sum_block(const Matrix& left, const Matrix& right, const double* factors, int64_t length,
               Range rows, Range cols, T* out, Scratch<T>& scratch) {
  constexpr int S = kSpan<T>;
  const int64_t height = round_up(rows.count, kHeight), width = round_up(cols.count, S);
  const int64_t stride = right.cols.size;
  T* rights = scratch.reserve((kTokens + 1) * (height + width));
  T *lefts = rights + kTokens * width, *buffer = lefts + kTokens * height;
  out += rows.begin * stride + cols.begin;
  int64_t token = 0;
  for (bool adds = false; !adds || token < left.rows.size; adds = true) {
    int64_t packed = 0;
    for (; token < left.rows.size && packed < kTokens; ++token) {
      const T factor = factors[token / length];
      if (factor == 0) continue;
      const T* l = left.read(token, rows.begin, rows.count, buffer);
      pack<kHeight>(l, rows.count, factor, lefts + packed * kHeight);
      const T* r = right.read(token, cols.begin, cols.count, buffer);
      pack<S>(r, cols.count, T{1}, rights + packed++ * S);
    }
    for (int64_t j = 0; j < width; j += S) {
      for (int64_t i = 0; i < height; i += kHeight) {
        const T *l = lefts + i * kTokens, *r = rights + j * kTokens;
        const int64_t down = std::min<int64_t>(kHeight, rows.count - i);
        const int64_t across = std::min<int64_t>(S, cols.count - j);
        if (down == kHeight && across == S) {
          outer_tile(l, r, packed, out + i * stride + j, stride, adds);
        } else {
          partial_tile(l, r, packed, out + i * stride + j, stride, adds, down, across);
        }
      }
    }
  }
}

// Cuts `total` into `parts` that are nearly equal, and multiples of `unit` but for the last.
std::vector<Range> cuts(int64_t total, int64_t parts, int64_t unit) {
  std::vector<Range> ranges;
  const int64_t size = round_up(ceil_div(total, std::max<int64_t>(parts, 1)), unit);
  for (int64_t i = 0; i * size < total; ++i) ranges.push_back(part(i, size, total));
  return ranges;
}

}  // namespace

void outer_sums(const Tensors& lefts, const Tensors& rights, const Tensors& sums,
                const Tensor& factors, int threads) {
  const Matrices left = as_matrices(lefts, 2), right = as_matrices(rights, 2);
  std::vector<Job> jobs;
  double work = 0;
  for (size_t i = 0; i < sums.size(); ++i) {
    const int64_t p = left[i].cols.size, d = right[i].cols.size;
    const double products = double(left[i].rows.size) * p * d;
    const int64_t down = std::max<int64_t>(ceil_div(p, kBlock), products > 0x1p20 ? threads : 1);
    const int64_t across = ceil_div(d, kBlock);  // no sum depends on the cuts
    for (const Range cols : cuts(d, across, kSpan<float>)) {
      for (const Range rows : cuts(p, down, kHeight)) jobs.push_back({i, rows, cols});
    }
    work += products / 8;
  }
  parallel(jobs.size(), work, threads, [&](Tasks tasks) {
    std::tuple<Scratch<float>, Scratch<double>> scratch;
    for (int64_t t; tasks.next(t);) {
      const size_t i = jobs[t].pair;
      with_compute_type({sums[i]}, [&](auto zero) {
        using T = decltype(zero);
        sum_block(left[i], right[i], factors.as<double>(), lefts[i].shape[1], jobs[t].rows,
                  jobs[t].cols, sums[i].as<T>(), std::get<Scratch<T>>(scratch));
      });
    }
  });
}

}  // namespace pk
