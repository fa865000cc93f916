// Gradients of biases and normalisation layers, and norms of embedding gradients.
#include "kernels.h"
#include "norms.h"
#include "products.h"

namespace pk {
namespace {

template <class T>
double sq_deviation(const T* x, T mean, int64_t count) {
  return reduce<T>(count, [=](auto read) { return (read(x) - mean) * (read(x) - mean); });
}

// `tokens` holds one example's (id, row) pairs, sorted: rows with one id add up before squaring.
template <class T>
double lookup_sq_norm(const std::vector<std::pair<int64_t, int64_t>>& tokens, const Matrix& g,
                      Scratch<T>& scratch) {
  const int64_t width = g.cols.size;
  T *total = scratch.zeros(2 * width), *buffer = total + width;
  double sq_norm = 0;
  for (size_t t = 0; t < tokens.size(); ++t) {
    const T* row = g.read(tokens[t].second, 0, width, buffer);
    for (int64_t i = 0; i < width; ++i) total[i] += row[i];
    if (t + 1 < tokens.size() && tokens[t + 1].first == tokens[t].first) continue;
    sq_norm += dot(total, total, width);
    std::fill_n(total, width, T{});
  }
  return sq_norm;
}

}  // namespace

void token_sums(const Tensors& grads, const Tensors& sums, int threads) {
  for (size_t i = 0; i < grads.size(); ++i) {
    const Matrix g(grads[i], 2);
    const int64_t length = grads[i].shape[1], width = g.cols.size;
    with_compute_type({sums[i]}, [&](auto zero) {
      using T = decltype(zero);
      parallel(grads[i].shape[0], double(g.rows.size) * width, threads, [&](Tasks tasks) {
        Scratch<T> scratch;
        T* buffer = scratch.reserve(width);
        for (int64_t b; tasks.next(b);) {
          T* __restrict total = sums[i].as<T>() + b * width;
          std::fill_n(total, width, T{});
          for (int64_t row = b * length; row < (b + 1) * length; ++row) {
            const T* values = g.read(row, 0, width, buffer);
            for (int64_t k = 0; k < width; ++k) total[k] += values[k];
          }
        }
      });
    });
  }
}

void embedding_sq_norm(const Tensor& ids, const Tensor& grad_outputs, const Tensor& out,
                       int threads) {
  const Matrix g(grad_outputs, 2);
  const int64_t length = ids.shape[1];
  with_compute_type({grad_outputs}, [&](auto zero) {
    using T = decltype(zero);
    parallel(ids.shape[0], double(g.rows.size) * g.cols.size, threads, [&](Tasks tasks) {
      Scratch<T> scratch;
      Scratch<double> wide;
      std::vector<std::pair<int64_t, int64_t>> tokens;
      for (int64_t b; tasks.next(b);) {
        tokens.clear();
        for (int64_t row = b * length; row < (b + 1) * length; ++row) {
          if (const int64_t id = ids.as<int64_t>()[row]; id >= 0) tokens.emplace_back(id, row);
        }
        std::sort(tokens.begin(), tokens.end());
        const double sq_norm = lookup_sq_norm(tokens, g, scratch);
        out.as<double>()[b] = in_range<T>(sq_norm) ? sq_norm : lookup_sq_norm(tokens, g, wide);
      }
    });
  });
}

void layer_norm_grads(const Tensor& inputs, const Tensor& grad_outputs, double eps, bool centre,
                      const Tensor& out, int threads) {
  const Matrix xs(inputs, 2), gs(grad_outputs, 2);
  const int64_t batch = inputs.shape[0], length = inputs.shape[1], width = inputs.shape[2];
  with_compute_type({out}, [&](auto zero) {
    using T = decltype(zero);
    parallel(batch, 4.0 * xs.rows.size * width, threads, [&](Tasks tasks) {
      Scratch<T> scratch;
      T* buffer = scratch.reserve(2 * width);
      for (int64_t b; tasks.next(b);) {
        T* __restrict weight = out.as<T>() + b * width;
        T* __restrict bias = out.as<T>() + (batch + b) * width;
        std::fill_n(weight, width, T{}), std::fill_n(bias, width, T{});
        for (int64_t row = b * length; row < (b + 1) * length; ++row) {
          const T *x = xs.read(row, 0, width, buffer), *g = gs.read(row, 0, width, buffer + width);
          const T mean = centre ? sum(x, width) / width : 0;
          const T inverse_std = 1 / std::sqrt(sq_deviation(x, mean, width) / width + eps);
          for (int64_t i = 0; i < width; ++i) {
            weight[i] += g[i] * ((x[i] - mean) * inverse_std);
            bias[i] += g[i];
          }
        }
      }
    });
  });
}

void group_norm_grads(const Tensor& inputs, const Tensor& grad_outputs, int64_t groups, double eps,
                      const Tensor& out, int threads) {
  const Matrix xs(inputs, 2), gs(grad_outputs, 2);
  const int64_t channels = inputs.shape[1] / groups, area = inputs.shape[2];
  with_compute_type({out}, [&](auto zero) {
    using T = decltype(zero);
    parallel(inputs.shape[0] * groups, 4.0 * xs.rows.size * area, threads, [&](Tasks tasks) {
      Block<T> x_block, g_block;
      for (int64_t task; tasks.next(task);) {
        x_block.load(xs, task * channels, channels, 0, area);
        g_block.load(gs, task * channels, channels, 0, area);
        T *weight = out.as<T>() + task * channels, *bias = weight + xs.rows.size;
        double total = 0, deviation = 0;
        for (int64_t c = 0; c < channels; ++c) {
          total += sum(x_block.rows[c], area);
          bias[c] = sum(g_block.rows[c], area);
        }
        const T mean = total / (channels * area);
        for (int64_t c = 0; c < channels; ++c) {
          const T *x = x_block.rows[c], *g = g_block.rows[c];
          deviation += sq_deviation(x, mean, area);
          weight[c] = reduce<T>(area, [=](auto read) { return read(g) * (read(x) - mean); });
        }
        const T inverse_std = 1 / std::sqrt(deviation / (channels * area) + eps);
        for (int64_t c = 0; c < channels; ++c) weight[c] *= inverse_std;
      }
    });
  });
}

}  // namespace pk
