// Each example's ||G^T A||^2 for a linear layer, tile by tile.
#include "kernels.h"
#include "norms.h"
#include "products.h"

namespace pk {
namespace {

constexpr int64_t kTile = 192;

struct Sums {
  double value = 0, size_of_terms = 0;
};

struct Layer {
  Layer(const Tensor& inputs, const Tensor& grad_outputs)
      : a(inputs, 2),
        g(grad_outputs, 2),
        a_columns(a.transposed()),
        g_columns(g.transposed()),
        tokens(inputs.shape[1]),
        // The triangles of two Gram matrices against the gradient itself.
        by_grams(0.5 * (tokens + 4) * (a.cols.size + g.cols.size) <
                 double(a.cols.size) * g.cols.size),
        tiles(by_grams ? triangle_size(ceil_div(tokens, kTile))
                       : ceil_div(a.cols.size, kTile) * ceil_div(g.cols.size, kTile)) {}

  const Matrix a, g, a_columns, g_columns;
  const int64_t tokens;
  const bool by_grams;
  const int64_t tiles;
};

template <class T>
class TileWorker {
 public:
  explicit TileWorker(const Layer& layer) : layer_(layer) {}

  Sums operator()(int64_t example, int64_t tile) {
    return layer_.by_grams ? gram_tile(example, tile) : gradient_tile(example, tile);
  }

 private:
  Sums gram_tile(int64_t example, int64_t tile) {
    const auto [i, j] = triangle_tile(tile);
    Range rows = part(i, kTile, layer_.tokens), cols = part(j, kTile, layer_.tokens);
    rows.begin += example * layer_.tokens, cols.begin += example * layer_.tokens;
    const int64_t stride = round_up(cols.count, kLanes<T>), size = rows.count * stride;
    T *aa = scratch_.zeros(2 * size), *gg = aa + size;
    multiplier_.add(layer_.a, rows, layer_.a, cols, {0, layer_.a.cols.size}, aa, stride);
    multiplier_.add(layer_.g, rows, layer_.g, cols, {0, layer_.g.cols.size}, gg, stride);
    // Entries above the diagonal count twice. A few just below it were filled in by their tile.
    for (int64_t r = 0; i == j && r < rows.count; ++r) {
      aa[r * stride + r] /= 2;
      for (int64_t c = r - r % kTileCols; c < r; ++c) aa[r * stride + c] = 0;
    }
    const double size_of_terms = reduce<T>(size, [=](auto read) {
      const auto term = read(aa) * read(gg);
      return term < 0 ? -term : term;
    });
    return {2 * dot(aa, gg, size), 2 * size_of_terms};
  }

  Sums gradient_tile(int64_t example, int64_t tile) {
    const int64_t across = ceil_div(layer_.a.cols.size, kTile);
    const Range rows = part(tile / across, kTile, layer_.g.cols.size);
    const Range cols = part(tile % across, kTile, layer_.a.cols.size);
    T* gradient = scratch_.zeros(rows.count * cols.count);
    multiplier_.add(layer_.g_columns, rows, layer_.a_columns, cols,
                    {example * layer_.tokens, layer_.tokens}, gradient, cols.count);
    return {dot(gradient, gradient, rows.count * cols.count), 0};
  }

  const Layer& layer_;
  Multiplier<T> multiplier_;
  Scratch<T> scratch_;
};

// Fills in `out` for these examples, and returns those for which T was not enough.
template <class T>
std::vector<int64_t> measure(const Layer& layer, const std::vector<int64_t>& examples, double* out,
                             int threads) {
  std::vector<Sums> sums(examples.size() * layer.tiles);
  const double work =
      4.0 * examples.size() * layer.tokens * (layer.a.cols.size + layer.g.cols.size);
  parallel(sums.size(), work, threads, [&](Tasks tasks) {
    TileWorker<T> worker(layer);
    for (int64_t t; tasks.next(t);) sums[t] = worker(examples[t / layer.tiles], t % layer.tiles);
  });
  std::vector<int64_t> doubtful;
  for (size_t e = 0; e < examples.size(); ++e) {
    Sums total;
    for (int64_t t = e * layer.tiles, end = t + layer.tiles; t < end; ++t) {
      total.value += sums[t].value, total.size_of_terms += sums[t].size_of_terms;
    }
    // Even double can cancel completely: never report less than its rounding.
    out[examples[e]] = std::max(total.value, 0x1p-50 * total.size_of_terms);
    if (!in_range<T>(total.value) || cancelled(total.value, total.size_of_terms)) {
      doubtful.push_back(examples[e]);
    }
  }
  return doubtful;
}

void layer_sq_norms(const Tensor& inputs, const Tensor& grad_outputs, double* out, int threads) {
  const Layer layer(inputs, grad_outputs);
  const int64_t batch = inputs.shape[0];
  with_compute_type({inputs, grad_outputs}, [&](auto zero) {
    using T = decltype(zero);
    if (layer.tokens == 1) {
      const double work = double(batch) * (layer.a.cols.size + layer.g.cols.size);
      return parallel_for(batch, work, threads, [&](int64_t b) {
        out[b] = checked_row_sq_norm<T>(layer.a, b) * checked_row_sq_norm<T>(layer.g, b);
      });
    }
    std::vector<int64_t> examples(batch);
    for (int64_t b = 0; b < batch; ++b) examples[b] = b;
    examples = measure<T>(layer, examples, out, threads);
    if (std::is_same_v<T, float>) measure<double>(layer, examples, out, threads);
  });
}

}  // namespace

void outer_sq_norms(const Tensors& lefts, const Tensors& rights, const Tensor& out, int threads) {
  std::vector<double> own(out.shape[0]);
  std::fill_n(out.as<double>(), own.size(), 0.0);
  for (size_t i = 0; i < lefts.size(); ++i) {
    layer_sq_norms(rights[i], lefts[i], own.data(), threads);
    for (size_t b = 0; b < own.size(); ++b) out.as<double>()[b] += own[b];
  }
}

}  // namespace pk
