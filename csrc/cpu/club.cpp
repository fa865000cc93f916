// The all-pairs CLUB bounds, which are covariances over the batch.
#include "kernels.h"
#include "matrix.h"
#include "pages.h"

namespace pk {
namespace {

constexpr int64_t kWide = 2048;  // most columns in a task; 64 such rows stay in L2

// Rows are read four at a time, for as many streams from memory, and all arithmetic is in double.
template <class T, class Body>
PK_INLINE void each_four_rows(const Matrix& m, int64_t col, int64_t count, Body body) {
  T buffers[4][kWide];
  by_fours(m.rows.size, [&](int64_t first, auto how_many) {
    const T* rows[how_many];
    for (int r = 0; r < how_many; ++r) rows[r] = m.read(first + r, col, count, buffers[r]);
    body(first, rows, how_many);
  });
}

// Columns are measured from their first row, so that a large mean cancels before it is multiplied.
template <class T>
double sum_covariances(const Matrix& a, const Matrix& b, int64_t col, int64_t count) {
  alignas(64) T a0[kWide], b0[kWide], buffers[4][kWide];
  alignas(64) double a_sum[kWide], b_sum[kWide], products[kWide];
  for (double* sums : {a_sum, b_sum, products}) std::fill_n(sums, count, 0.0);
  a.copy(0, col, count, a0), b.copy(0, col, count, b0);
  each_four_rows<T>(a, col, count, [&](int64_t first, const T* const* u, auto how_many) {
    constexpr int size = decltype(how_many)::value;
    const T* v[size];
    for (int r = 0; r < size; ++r) v[r] = b.read(first + r, col, count, buffers[r]);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      double su = a_sum[i], sv = b_sum[i], product = products[i];
      PK_UNROLL for (int r = 0; r < size; ++r) {
        const double du = double(u[r][i]) - a0[i], dv = double(v[r][i]) - b0[i];
        su += du, sv += dv, product += du * dv;
      }
      a_sum[i] = su, b_sum[i] = sv, products[i] = product;
    }
  });
  const double share = 1.0 / a.rows.size;
  for (int64_t i = 0; i < count; ++i) products[i] -= a_sum[i] * (b_sum[i] * share);
  return sum(products, count) / a.rows.size;
}

template <class T>
void centre_columns(const Matrix& x, int64_t col, int64_t count, double scale, const Matrix& out) {
  alignas(64) T buffer[kWide];
  alignas(64) double origin[kWide], mean[kWide];
  std::fill_n(mean, count, 0.0);
  x.copy(0, col, count, origin);
  each_four_rows<T>(x, col, count, [&](int64_t, const T* const* rows, auto how_many) {
    constexpr int size = decltype(how_many)::value;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      double total = mean[i];
      PK_UNROLL for (int r = 0; r < size; ++r) total += rows[r][i] - origin[i];
      mean[i] = total;
    }
  });
  for (int64_t i = 0; i < count; ++i) mean[i] /= x.rows.size;
  for (int64_t r = 0; r < x.rows.size; ++r) {
    const T* row = x.read(r, col, count, buffer);
    T* direct = out.direct<T>(r, col, count);
    T* to = direct ? direct : buffer;
    for (int64_t i = 0; i < count; ++i) to[i] = (row[i] - origin[i] - mean[i]) * scale;
    out.write(r, col, count, to);
  }
}

int64_t span_count(const Matrix& m) { return ceil_div(m.cols.size, kWide); }

template <class Body>
void each_span(const Matrix& m, int threads, Body body) {
  parallel_for(span_count(m), double(m.rows.size) * m.cols.size, threads, [&](int64_t s) {
    const int64_t span = round_up(ceil_div(m.cols.size, span_count(m)), 16);
    body(s, s * span, std::min(span, m.cols.size - s * span));
  });
}

}  // namespace

double covariance(const Tensor& a, const Tensor& b, int threads) {
  const Matrix left(a, 1), right(b, 1);
  std::vector<double> partial(span_count(left));
  with_compute_type({a, b}, [&](auto zero) {
    each_span(left, threads, [&](int64_t s, int64_t col, int64_t count) {
      partial[s] = sum_covariances<decltype(zero)>(left, right, col, count);
    });
  });
  return sum(partial.data(), partial.size());
}

void centred(const Tensor& x, double scale, const Tensor& out, int threads) {
  const Matrix from(x, 1), to(out, 1);
  const int bytes = to.holds<double>() ? 8 : to.holds<float>() ? 4 : 2;
  map_pages(out.data, to.rows.size * to.cols.size * bytes, threads);
  with_compute_type({x, out}, [&](auto zero) {
    each_span(from, threads, [&](int64_t, int64_t col, int64_t count) {
      centre_columns<decltype(zero)>(from, col, count, scale, to);
    });
  });
}

double label_covariance(const Tensor& logits, const Tensor& labels, int threads) {
  const Matrix z(logits, 1);
  const int64_t batch = z.rows.size, classes = z.cols.size, *y = labels.as<int64_t>();
  std::vector<double> shares(classes), gaps(batch);
  for (int64_t r = 0; r < batch; ++r) shares[y[r]] += 1;
  for (double& share : shares) share /= batch;
  parallel(batch, double(batch) * classes, threads, [&](Tasks tasks) {
    Scratch<double> scratch;
    double* buffer = scratch.reserve(classes);
    for (int64_t r; tasks.next(r);) {
      const double *row = z.read(r, 0, classes, buffer), own = row[y[r]], *f = shares.data();
      // A class that the batch lacks may have a logit of minus infinity.
      gaps[r] = reduce<double>(classes, [=](auto read) {
        const auto term = read(f) * (own - read(row));
        return read(f) > 0 ? term : decltype(term){};
      });
    }
  });
  return sum(gaps.data(), batch) / batch;
}

}  // namespace pk
