// Squared distances and PD-SGD's log-likelihood ratios, always from differences: subtracting two
// squared norms loses every digit at 10^8 parameters.
#include <numeric>

#include "kernels.h"
#include "norms.h"
#include "products.h"

namespace pk {
namespace {

// Long rows are cut into at most this many spans, each with its own partial sums.
constexpr int64_t kSpans = 64;

template <class T>
double sq_distance(const Matrix& x, int64_t i, const Matrix& y, int64_t j) {
  T x_buffer[Pieces::kMost], y_buffer[Pieces::kMost];
  double total = 0;
  for (int64_t col = 0; col < x.cols.size; col += Pieces::kMost) {
    const int64_t count = std::min(Pieces::kMost, x.cols.size - col);
    const T *a = x.read(i, col, count, x_buffer), *b = y.read(j, col, count, y_buffer);
    total +=
        reduce<T>(count, [=](auto read) { return SquaredDifference::apply(read(a), read(b)); });
  }
  return total;
}

template <class T>
void sq_distances(const Matrix& x, const Matrix& y, double* out, int threads) {
  constexpr int64_t kTile = 64;
  const int64_t n = x.rows.size, m = y.rows.size, width = x.cols.size;
  const int64_t across = ceil_div(m, kTile), tiles = ceil_div(n, kTile) * across;
  if (tiles == 0) return;
  const int64_t spans = std::clamp<int64_t>(width / (16 * kDepth<T>), 1, ceil_div(kSpans, tiles));
  const int64_t span = round_up(ceil_div(width, spans), 16);
  std::vector<double> partial((spans - 1) * n * m);
  const double work = double(n) * m * (width + 16);
  parallel(tiles * spans, work, threads, [&](Tasks tasks) {
    Multiplier<T, SquaredDifference> multiplier;
    for (int64_t task; tasks.next(task);) {
      const int64_t s = task / tiles, tile = task % tiles;
      const Range rows = part(tile / across, kTile, n), cols = part(tile % across, kTile, m);
      double* to = (s ? partial.data() + (s - 1) * n * m : out) + rows.begin * m + cols.begin;
      for (int64_t r = 0; r < rows.count; ++r) std::fill_n(to + r * m, cols.count, 0.0);
      multiplier.add(x, rows, y, cols, part(s, span, width), to, m);
    }
  });
  parallel_for(n, double(n) * m * spans, threads, [&](int64_t i) {
    double* row = out + i * m;
    for (int64_t s = 0; s + 1 < spans; ++s) {
      for (int64_t j = 0; j < m; ++j) row[j] += partial[(s * n + i) * m + j];
    }
    for (int64_t j = 0; std::is_same_v<T, float> && j < m; ++j) {
      if (!in_range<T>(row[j])) row[j] = sq_distance<double>(x, i, y, j);
    }
  });
}

// With d = seed - other and e = noisy - seed, a log ratio is the sum of d (d + 2e) over 2 sigma^2.
struct Gradients {
  Matrices noisy, seed, others;
};

// The sums of these rows. Returns the rows for which T's range was too small.
template <class T>
std::vector<int64_t> ratio_sums(const Gradients& in, const std::vector<int64_t>& chosen,
                                double* out, int threads) {
  constexpr int64_t kBand = 256;
  const Pieces pieces(in.others, Pieces::kLong);
  const int64_t most = std::min(Pieces::kLong, round_up(pieces.width, 16));
  const int64_t m = chosen.size(), bands = ceil_div(m, kBand);
  const int64_t spans = std::min(ceil_div(pieces.width, Pieces::kLong), kSpans);
  // Squares apart from products. Among larger terms, squares of values on a grid would round one
  // way more often than the other.
  std::vector<double> squares(spans * m), products(spans * m);
  parallel(spans * bands, (m + 2.0) * (pieces.width + 16), threads, [&](Tasks tasks) {
    Scratch<T> scratch;
    T *twice_noise = scratch.reserve(6 * most), *buffers = twice_noise + most;
    for (int64_t task; tasks.next(task);) {
      const int64_t span = task / bands;
      const Range band = part(task % bands, kBand, m);
      double totals[2][kBand] = {};
      for (int64_t p = pieces.size * span / spans; p < pieces.size * (span + 1) / spans; ++p) {
        const auto piece = pieces[p];
        const T* s = in.seed[piece.matrix].read(0, piece.col, piece.count, buffers + 4 * most);
        const T* y = in.noisy[piece.matrix].read(0, piece.col, piece.count, buffers);
        for (int64_t i = 0; i < piece.count; ++i) twice_noise[i] = 2 * (y[i] - s[i]);
        by_fours(band.count, [&](int64_t first, auto how_many) {
          constexpr int size = decltype(how_many)::value;
          const T* rows[size];
          for (int r = 0; r < size; ++r) {
            rows[r] = in.others[piece.matrix].read(chosen[band.begin + first + r], piece.col,
                                                   piece.count, buffers + r * most);
          }
          double sums[2 * size] = {};
          reduce_rows<T, 2 * size>(piece.count, sums, [&](auto read, int r) {
            const auto d = read(s) - read(rows[r % size]);
            return d * (r < size ? d : read(twice_noise));
          });
          for (int r = 0; r < 2 * size; ++r) totals[r / size][first + r % size] += sums[r];
        });
      }
      std::copy_n(totals[0], band.count, &squares[span * m + band.begin]);
      std::copy_n(totals[1], band.count, &products[span * m + band.begin]);
    }
  });
  std::vector<int64_t> doubtful;
  for (int64_t r = 0; r < m; ++r) {
    double square = 0, product = 0;
    for (int64_t span = 0; span < spans; ++span)
      square += squares[span * m + r], product += products[span * m + r];
    out[chosen[r]] = square + product;
    if (!in_range<T>(square + std::abs(product))) doubtful.push_back(chosen[r]);
  }
  return doubtful;
}

void narrow_ratio_sums(const Gradients& in, int64_t width, double* out, int threads) {
  constexpr int64_t kBand = 512;
  const int64_t m = in.others[0].rows.size;
  Matrices sideways;
  for (const Matrix& rows : in.others) sideways.push_back(rows.transposed());
  parallel_for(ceil_div(m, kBand), double(m) * width, threads, [&](int64_t task) {
    const Range band = part(task, kBand, m);
    double column[kBand], s[kNarrow], y[kNarrow];
    double* totals = out + band.begin;
    std::fill_n(totals, band.count, 0.0);
    for (size_t i = 0; i < sideways.size(); ++i) {
      const int64_t cols = sideways[i].rows.size;
      in.seed[i].copy(0, 0, cols, s), in.noisy[i].copy(0, 0, cols, y);
      for (int64_t c = 0; c < cols; ++c) {
        sideways[i].copy(c, band.begin, band.count, column);
        const double seed = s[c], twice_noise = 2 * (y[c] - seed);
        for (int64_t r = 0; r < band.count; ++r)
          totals[r] += (seed - column[r]) * ((seed - column[r]) + twice_noise);
      }
    }
  });
}

}  // namespace

void pairwise_sqdist(const Tensor& x, const Tensor& y, const Tensor& out, int threads) {
  with_compute_type({x, y}, [&](auto zero) {
    sq_distances<decltype(zero)>(Matrix(x, 1), Matrix(y, 1), out.as<double>(), threads);
  });
}

void log_ratios(const Tensors& noisy, const Tensors& seed, const Tensors& others, double sigma,
                const Tensor& out, int threads) {
  const Gradients in{as_matrices(noisy, 0), as_matrices(seed, 0), as_matrices(others, 1)};
  const int64_t m = out.shape[0], width = Pieces(in.others).width;
  double* ratios = out.as<double>();
  if (width < kNarrow) {
    narrow_ratio_sums(in, width, ratios, threads);
  } else {
    std::vector<int64_t> rows(m);
    std::iota(rows.begin(), rows.end(), 0);
    if (!any_double(noisy) && !any_double(seed) && !any_double(others))
      rows = ratio_sums<float>(in, rows, ratios, threads);
    if (!rows.empty()) ratio_sums<double>(in, rows, ratios, threads);
  }
  for (int64_t r = 0; r < m; ++r) ratios[r] = ratios[r] / sigma / sigma / 2;
}

int64_t count_similar(const Tensor& ratios, double gamma, int counting, double offset, int) {
  double* first = ratios.as<double>();
  const auto far = [=](double ratio) { return !(std::abs(ratio) <= gamma); };
  double* last = first + ratios.shape[0];
  if (Counting(counting) == Counting::kSimple)
    return 1 + (last - first) - std::count_if(first, last, far);
  if (Counting(counting) == Counting::kBins) {
    return 1 + std::count_if(first, last,
                             [=](double r) { return std::floor(r / gamma + offset) == 0; });
  }
  // The fullest window of width gamma that starts at a batch, or at the seed, and covers the seed.
  last = std::remove_if(first, last, far);
  std::sort(first, last);
  int64_t most = last - std::lower_bound(first, last, 0.0);
  for (double* start = first; start != last && *start < 0; ++start) {
    most = std::max<int64_t>(most, std::upper_bound(start, last, *start + gamma) - start);
  }
  return 1 + most;
}

}  // namespace pk
