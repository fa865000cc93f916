// Centred Gram matrices and their inner products.
#include "elementary.h"
#include "kernels.h"
#include "norms.h"
#include "pages.h"
#include "products.h"

namespace pk {
namespace {

// A result this much smaller than what it was subtracted from has too few digits left. Its matrix
// is then marked with NaN, as in cka/reference.py, and Python redoes it.
constexpr double kResolved = 0x1p-10;

// CKA ignores a shift and a scale, so features are moved to mean zero and size about one as they
// are loaded. Otherwise a large mean would cancel every digit, and a large scale overflow.
template <class T>
struct Layer {
  explicit Layer(const Tensor& tensor) : x(tensor, 1), mean(x.cols.size) {}

  // Fills in these columns' means; returns their largest distance from the first row.
  double measure(Range cols) {
    T first[Pieces::kMost], buffer[Pieces::kMost], spread[Pieces::kMost];
    T* __restrict shift = mean.data() + cols.begin;
    x.copy(0, cols.begin, cols.count, first);
    std::fill_n(spread, cols.count, T{});
    const T share = T(1) / x.rows.size;
    for (int64_t r = 1; r < x.rows.size; ++r) {
      const T* row = x.read(r, cols.begin, cols.count, buffer);
      for (int64_t i = 0; i < cols.count; ++i) {
        const T distance = row[i] - first[i], size = std::abs(distance);
        shift[i] += distance * share;
        spread[i] = size > spread[i] ? size : spread[i];
      }
    }
    for (int64_t i = 0; i < cols.count; ++i) shift[i] += first[i];
    return *std::max_element(spread, spread + cols.count);
  }

  void load(Block<T>& block, Range rows, Range cols) const {
    block.allocate(rows.count, cols.count);
    const T *shift = mean.data() + cols.begin, factor = scale;
    for (int64_t r = 0; r < rows.count; ++r) {
      T* to = block.writable(r);
      const T* from = x.read(rows.begin + r, cols.begin, cols.count, to);
      for (int64_t i = 0; i < cols.count; ++i) to[i] = (from[i] - shift[i]) * factor;
    }
  }

  Matrix x;
  std::vector<T> mean;
  T scale = 1;
};

template <class T>
void standardise(std::vector<Layer<T>>& layers, const Pieces& pieces, int threads) {
  std::vector<double> spreads(pieces.size), widest(layers.size());
  parallel_for(pieces.size, double(layers[0].x.rows.size) * pieces.width, threads, [&](int64_t p) {
    spreads[p] = layers[pieces[p].matrix].measure({pieces[p].col, pieces[p].count});
  });
  for (int64_t p = 0; p < pieces.size; ++p) {
    widest[pieces[p].matrix] = std::max(widest[pieces[p].matrix], spreads[p]);
  }
  constexpr int kMost = std::numeric_limits<T>::max_exponent - 2;
  for (size_t l = 0; l < layers.size(); ++l) {
    if (widest[l] > 0)
      layers[l].scale = std::ldexp(1.0, -std::clamp(std::ilogb(widest[l]), -kMost, kMost));
  }
}

template <class T>
void mirror(T* gram, int64_t n, Range rows, Range cols) {
  constexpr int W = kLanes<T>;
  const int64_t row_end = rows.begin + rows.count, col_end = cols.begin + cols.count;
  for (int64_t j = cols.begin; j < col_end; j += W) {
    int64_t i = rows.begin;
    for (; i + W <= std::min(j, row_end) && j + W <= col_end; i += W) {
      Vec<T> tile[W];
      PK_UNROLL for (int k = 0; k < W; ++k) tile[k] = load(gram + (i + k) * n + j);
      transpose(tile);
      PK_UNROLL for (int k = 0; k < W; ++k) store(gram + (j + k) * n + i, tile[k]);
    }
    for (int64_t col = j; col < std::min(j + W, col_end); ++col) {
      for (int64_t row = i; row < std::min(col, row_end); ++row)
        gram[col * n + row] = gram[row * n + col];
    }
  }
}

template <class T>
void linear_grams(const std::vector<Layer<T>>& layers, T* grams, int64_t total_width, int threads) {
  const int64_t n = layers[0].x.rows.size, count = layers.size();
  // Large tiles load less, small ones feed more threads; no sum's order depends on the choice.
  int64_t side = 512;
  while (side > 128 && count * triangle_size(ceil_div(n, side)) < 4 * threads - 3) side /= 2;
  const int64_t tiles = triangle_size(ceil_div(n, side));
  // With few samples there are few tiles, so long rows are cut into spans as well.
  const int64_t spans = n > 128 ? 1 : std::clamp<int64_t>(total_width / count / 8192, 1, 16);
  Scratch<T> scratch;
  T* partial = scratch.reserve((spans - 1) * count * n * n);
  parallel(spans * count * tiles, double(n) * n * (total_width + 16) / 8, threads,
           [&](Tasks tasks) {
             Block<T> left, right;
             for (int64_t task; tasks.next(task);) {
               const int64_t index = task / tiles, span = index / count;
               const Layer<T>& layer = layers[index % count];
               const auto [i, j] = triangle_tile(task % tiles);
               const Range rows = part(i, side, n), cols = part(j, side, n);
               T* gram = span ? partial + (index - count) * n * n : grams + index * n * n;
               T* tile = gram + rows.begin * n + cols.begin;
               for (int64_t r = 0; r < rows.count; ++r) std::fill_n(tile + r * n, cols.count, T{});
               const Range own = part(span, ceil_div(layer.x.cols.size, spans), layer.x.cols.size);
               const int64_t depth = even_depth<T>(own.count);
               for (int64_t done = 0; done < own.count; done += depth) {
                 const Range features{own.begin + done, std::min(depth, own.count - done)};
                 layer.load(left, rows, features);
                 if (i != j) layer.load(right, cols, features);
                 add_products(left, i == j ? left : right, tile, n);
               }
               mirror(gram, n, rows, cols);
             }
           });
  for (int64_t span = 1; span < spans; ++span, partial += count * n * n) {
    for (int64_t i = 0; i < count * n * n; ++i) grams[i] += partial[i];
  }
}

// The median of all n^2 distances: n zeros on the diagonal, then each upper entry twice.
template <class T>
double median_distance(const T* distances, int64_t n) {
  std::vector<T> upper;
  upper.reserve(triangle_size(n - 1));
  for (int64_t i = 0; i < n; ++i)
    upper.insert(upper.end(), distances + i * n + i + 1, distances + (i + 1) * n);
  if (std::any_of(upper.begin(), upper.end(), [](T d) { return d != d; })) return NAN;
  const int64_t low = (n * n - 1) / 2 - n, high = n * n / 2 - n;
  const auto middle = upper.begin() + high / 2;
  std::nth_element(upper.begin(), middle, upper.end());
  const double below = low < 0               ? 0
                       : low / 2 == high / 2 ? *middle
                                             : *std::max_element(upper.begin(), middle);
  return (below + *middle) / 2;
}

template <class T>
void to_rbf(T* gram, int64_t n, double bandwidth) {
  constexpr int W = kLanes<T>;
  std::vector<T> sq_norms(n);
  for (int64_t i = 0; i < n; ++i) sq_norms[i] = gram[i * n + i];
  for (int64_t i = 0; i < n; ++i) {
    T* row = gram + i * n;
    for (int64_t j = 0; j < n; ++j) row[j] = std::max(sq_norms[i] + sq_norms[j] - 2 * row[j], T{});
  }
  const double spread = 2 * bandwidth * bandwidth * median_distance(gram, n);
  const bool resolved = spread > kResolved * *std::max_element(sq_norms.begin(), sq_norms.end());
  const T rate = resolved ? -1 / spread : NAN;
  for (int64_t i = 0; i < n * n; i += 4 * W) {
    Vec<T> values[4] = {};
    const size_t bytes = std::min<int64_t>(4 * W, n * n - i) * sizeof(T);
    std::memcpy(values, gram + i, bytes);
    for (auto& value : values) value *= rate;
    exp_nonpositive(values);
    std::memcpy(gram + i, values, bytes);
  }
}

template <class T>
void centre(T* gram, int64_t n, bool unbiased) {
  std::vector<double> sums(n);
  for (int64_t i = 0; i < n; ++i) {
    if (unbiased) gram[i * n + i] = 0;
    sums[i] = sum(gram + i * n, n);
  }
  const double half_mean = sum(sums.data(), n) / (unbiased ? n - 1 : n) / 2;
  std::vector<T> shifts(n);
  for (int64_t i = 0; i < n; ++i) shifts[i] = (sums[i] - half_mean) / (unbiased ? n - 2 : n);
  double left = 0, removed = 0;  // squared norms, the second roughly
  for (int64_t i = 0; i < n; ++i) {
    T* row = gram + i * n;
    for (int64_t j = 0; j < n; ++j) row[j] -= shifts[i] + shifts[j];
    if (unbiased) row[i] = 0;
    left += dot(row, row, n), removed += sums[i] * sums[i] / n;
  }
  if (!in_range<T>(left) || left < kResolved * kResolved * removed) gram[0] = NAN;
}

}  // namespace

void centred_grams(const Tensors& tensors, std::optional<double> bandwidth, bool unbiased,
                   const Tensor& grams, const Tensor& scales, int threads) {
  const Pieces pieces(as_matrices(tensors, 1));
  const int64_t n = grams.shape[1];
  with_compute_type({grams}, [&](auto zero) {
    using T = decltype(zero);
    std::vector<Layer<T>> layers(tensors.begin(), tensors.end());
    map_pages(grams.data, layers.size() * n * n * sizeof(T), threads);
    standardise(layers, pieces, threads);
    linear_grams(layers, grams.as<T>(), pieces.width, threads);
    parallel_for(layers.size(), 4.0 * n * n * layers.size(), threads, [&](int64_t l) {
      T* gram = grams.as<T>() + l * n * n;
      if (bandwidth) to_rbf(gram, n, *bandwidth);
      centre(gram, n, unbiased);
      scales.as<double>()[l] = layers[l].scale;
    });
  });
}

void gram_products(const Tensor& grams, const Tensor& out, int threads) {
  const int64_t count = grams.shape[0], size = grams.shape[1] * grams.shape[2];
  const int64_t spans = std::clamp<int64_t>(size / (16 * count + 4096), 1, 32);
  const Matrix flat(grams, 1);
  std::vector<double> partial(spans * count * count);
  with_compute_type({grams}, [&](auto zero) {
    parallel(spans, double(size) * count, threads, [&](Tasks tasks) {
      Multiplier<decltype(zero)> multiplier;
      for (int64_t s; tasks.next(s);) {
        const Range cols = part(s, round_up(ceil_div(size, spans), 16), size), all{0, count};
        multiplier.add(flat, all, flat, all, cols, &partial[s * count * count], count);
      }
    });
  });
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t j = i; j < count; ++j) {
      double total = 0;
      for (int64_t s = 0; s < spans; ++s) total += partial[(s * count + i) * count + j];
      out.as<double>()[i * count + j] = out.as<double>()[j * count + i] = total;
    }
  }
}

}  // namespace pk
