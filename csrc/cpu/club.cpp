// The all-pairs CLUB bounds, which are covariances over the batch.
#include "kernels.h"
#include "matrix.h"
#include "parallel.h"

namespace pk {
namespace {

constexpr int64_t kWide = 1024;  // columns per task; their float64 sums stay in L1

// Columns are measured from their first row, so that a large mean cancels before it is multiplied.
template <class T>
double sum_covariances(const Matrix& a, const Matrix& b, int64_t col, int64_t count) {
  T a0[kWide], b0[kWide], a_buffer[kWide], b_buffer[kWide];
  double a_sum[kWide], b_sum[kWide], products[kWide];
  for (double* sums : {a_sum, b_sum, products}) std::fill_n(sums, count, 0.0);
  a.copy(0, col, count, a0), b.copy(0, col, count, b0);
  for (int64_t r = 0; r < a.rows.size; ++r) {
    const T *u = a.read(r, col, count, a_buffer), *v = b.read(r, col, count, b_buffer);
    for (int64_t i = 0; i < count; ++i) {
      const double du = u[i] - a0[i], dv = v[i] - b0[i];
      a_sum[i] += du, b_sum[i] += dv, products[i] += du * dv;
    }
  }
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += products[i] - a_sum[i] * b_sum[i] / a.rows.size;
  return total / a.rows.size;
}

template <class T>
void centre_columns(const Matrix& x, int64_t col, int64_t count, T scale, const Matrix& out) {
  T first[kWide], mean[kWide], buffer[kWide];
  double sums[kWide];
  std::fill_n(sums, count, 0.0);
  x.copy(0, col, count, first);
  for (int64_t r = 1; r < x.rows.size; ++r) {
    const T* row = x.read(r, col, count, buffer);
    for (int64_t i = 0; i < count; ++i) sums[i] += row[i] - first[i];
  }
  for (int64_t i = 0; i < count; ++i) mean[i] = sums[i] / x.rows.size;
  for (int64_t r = 0; r < x.rows.size; ++r) {
    const T* row = x.read(r, col, count, buffer);
    T* direct = out.direct<T>(r, col, count);
    T* to = direct ? direct : buffer;
    for (int64_t i = 0; i < count; ++i) to[i] = (row[i] - first[i] - mean[i]) * scale;
    out.write(r, col, count, to);
  }
}

template <class Body>
void each_span(const Matrix& m, int threads, Body body) {
  parallel_for(ceil_div(m.cols.size, kWide), double(m.rows.size) * m.cols.size, threads,
               [&](int64_t s) { body(s, s * kWide, std::min(kWide, m.cols.size - s * kWide)); });
}

}  // namespace

double covariance(const Tensor& a, const Tensor& b, int threads) {
  const Matrix left(a, 1), right(b, 1);
  std::vector<double> partial(ceil_div(left.cols.size, kWide));
  with_compute_type({a, b}, [&](auto zero) {
    each_span(left, threads, [&](int64_t s, int64_t col, int64_t count) {
      partial[s] = sum_covariances<decltype(zero)>(left, right, col, count);
    });
  });
  return sum(partial.data(), partial.size());
}

void centred(const Tensor& x, double scale, const Tensor& out, int threads) {
  const Matrix from(x, 1), to(out, 1);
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
