// Per-example gradients of a convolution's weight, and their norms, with no stored im2col.
#include "kernels.h"
#include "norms.h"
#include "products.h"

namespace pk {
namespace {

// Positions in the zero-padded input, flattened. Output t reads cell outputs[t] + taps[k] through
// kernel entry k, whatever the number of dimensions, the stride or the dilation.
struct Grid {
  Grid(const Tensor& inputs, const Tensor& grad_outputs, const ConvGeometry& geometry) {
    const auto extend = [](std::vector<int64_t>& cells, int64_t side, int64_t count, int64_t first,
                           int64_t step) {
      std::vector<int64_t> extended;
      for (int64_t cell : cells) {
        for (int64_t i = 0; i < count; ++i) extended.push_back(cell * side + first + i * step);
      }
      cells = std::move(extended);
    };
    for (size_t d = 0; d < geometry.kernel.size(); ++d) {
      const int64_t side = inputs.shape[d + 2] + 2 * geometry.padding[d];
      extend(pixels, side, inputs.shape[d + 2], geometry.padding[d], 1);
      extend(outputs, side, grad_outputs.shape[d + 2], 0, geometry.stride[d]);
      extend(taps, side, geometry.kernel[d], 0, geometry.dilation[d]);
      cells *= side;
    }
    span = outputs.back() + 1;
    pixel_run = inputs.shape.back();
    output_run = geometry.stride.back() == 1 ? grad_outputs.shape.back() : 1;
  }

  std::vector<int64_t> pixels{0}, outputs{0}, taps{0};
  int64_t cells = 1, span;
  int64_t pixel_run, output_run;  // how many consecutive entries are adjacent cells
};

template <class T>
PK_INLINE void scatter(const T* values, const std::vector<int64_t>& cells, int64_t run, T* to) {
  const int64_t count = cells.size();
  if (run < kLanes<T>) {
    for (int64_t i = 0; i < count; ++i) to[cells[i]] = values[i];
    return;
  }
  for (int64_t i = 0; i < count; i += run) copy_run(values + i, run, to + cells[i]);
}

// One task is one group of channels of one example.
struct Conv {
  Conv(const Tensor& inputs, const Tensor& grad_outputs, const ConvGeometry& geometry)
      : x(inputs, 2),
        g(grad_outputs, 2),
        grid(inputs, grad_outputs, geometry),
        tasks(inputs.shape[0] * geometry.groups),
        channels(inputs.shape[1] / geometry.groups),
        filters(grad_outputs.shape[1] / geometry.groups),
        work(8.0 * g.rows.size * g.cols.size) {}

  const Matrix x, g;
  const Grid grid;
  const int64_t tasks, channels, filters;
  const double work;
};

template <class T>
class GradientWorker {
 public:
  explicit GradientWorker(const Conv& conv)
      : conv_(conv),
        grid_(conv.grid),
        // With few gaps between the outputs, a shifted image serves as an im2col row as it lies.
        shifted_(grid_.span <= 1.5 * grid_.outputs.size()),
        length_(shifted_ ? round_up(grid_.span, kLanes<T>) : grid_.outputs.size()),
        image_stride_(round_up(grid_.cells + kLanes<T>, kLanes<T>)),
        images_(image_memory_.zeros(conv.channels * image_stride_)),
        spread_(shifted_ ? spread_memory_.zeros(conv.filters * length_) : nullptr) {}

  void operator()(int64_t task, T* out) {
    place(conv_.x, task, conv_.channels, grid_.pixels, grid_.pixel_run, images_, image_stride_);
    if (shifted_)
      place(conv_.g, task, conv_.filters, grid_.outputs, grid_.output_run, spread_, length_);
    const int64_t width = conv_.channels * grid_.taps.size();
    std::fill_n(out, conv_.filters * width, T{});
    const int64_t depth = even_depth<T>(length_);
    for (int64_t done = 0; done < length_; done += depth) {
      const int64_t count = std::min(depth, length_ - done);
      if (shifted_) {
        left_.rows.resize(conv_.filters), left_.length = count;
        for (int64_t f = 0; f < conv_.filters; ++f) left_.rows[f] = spread_ + f * length_ + done;
      } else {
        left_.load(conv_.g, task * conv_.filters, conv_.filters, done, count);
      }
      for (int64_t first = 0; first < width; first += kPatchRows) {
        load_patches({first, std::min(kPatchRows, width - first)}, {done, count});
        add_products(left_, right_, out + first, width);
      }
    }
  }

 private:
  static constexpr int64_t kPatchRows = 64;

  void place(const Matrix& m, int64_t task, int64_t count, const std::vector<int64_t>& cells,
             int64_t run, T* to, int64_t stride) {
    for (int64_t first = 0; first < count; first += 16) {
      left_.load(m, task * count + first, std::min<int64_t>(16, count - first), 0, m.cols.size);
      for (int64_t r = 0; r < left_.size(); ++r) {
        scatter(left_.rows[r], cells, run, to + (first + r) * stride);
      }
    }
  }

  void load_patches(Range rows, Range cols) {
    right_.allocate(rows.count, shifted_ ? 0 : cols.count);
    const int64_t taps = grid_.taps.size(), *outputs = grid_.outputs.data();
    int64_t channel = rows.begin / taps, tap = rows.begin % taps;
    for (int64_t r = 0; r < rows.count; ++r) {
      const T* image = images_ + channel * image_stride_ + grid_.taps[tap];
      if (shifted_) {
        right_.rows[r] = image + cols.begin;
      } else {
        T* __restrict to = right_.writable(r);
        for (int64_t t = 0; t < cols.count; ++t) to[t] = image[outputs[cols.begin + t]];
      }
      if (++tap == taps) tap = 0, ++channel;
    }
  }

  const Conv& conv_;
  const Grid& grid_;
  const bool shifted_;
  const int64_t length_, image_stride_;
  Scratch<T> image_memory_, spread_memory_;
  T *const images_, *const spread_;
  Block<T> left_, right_;
};

// The Gram matrix of the patches is a sum of shifted copies of the Gram matrix of the pixels, so a
// ghost norm costs what it would for a 1 x 1 kernel.
template <class T>
class NormWorker {
 public:
  explicit NormWorker(const Conv& conv)
      : conv_(conv),
        grid_(conv.grid),
        x_(conv.x.transposed()),
        g_(conv.g.transposed()),
        stride_(round_up(grid_.cells + kLanes<T>, kLanes<T>)),
        pixel_at_(grid_.cells, -1) {
    for (size_t i = 0; i < grid_.pixels.size(); ++i) pixel_at_[grid_.pixels[i]] = i;
  }

  // Returns false if T was not enough.
  bool operator()(int64_t task, double& sq_norm) {
    const int64_t pixels = x_.rows.size, outputs = g_.rows.size;
    if (!padded_) padded_ = padded_memory_.zeros(pixels * stride_);
    // Only entries on or after the diagonal are weighted below; the rest need only be finite.
    const T* xx = gram(x_, task, conv_.channels);
    for (int64_t i = 0; i < pixels; ++i) {
      scatter(xx + i * pixels, grid_.pixels, grid_.pixel_run, padded_ + i * stride_);
    }
    T* gg = gram(g_, task, conv_.filters);
    T* weights = weight_memory_.zeros(stride_);
    double total = 0, size_of_terms = 0;
    for (int64_t t = 0; t < outputs; ++t) {
      T* row = gg + t * outputs;
      row[t] /= 2;
      scatter(row, grid_.outputs, grid_.output_run, weights);
      const int64_t first = grid_.outputs[t];
      sources_.clear();
      for (int64_t tap : grid_.taps) {
        const int64_t pixel = pixel_at_[first + tap];
        if (pixel >= 0) sources_.push_back(padded_ + pixel * stride_ + tap);
      }
      Vec<T> terms{}, sizes{};
      for (int64_t cell = first; cell < grid_.span; cell += kLanes<T>) {
        Vec<T> patches{};
        for (const T* source : sources_) patches += load(source + cell);
        const Vec<T> term = patches * load(weights + cell);
        terms += term, sizes += term < 0 ? -term : term;
      }
      total += 2 * sum(terms), size_of_terms += 2 * sum(sizes);
    }
    sq_norm = std::max(total, 0x1p-50 * size_of_terms);
    return in_range<T>(total) && !cancelled(total, size_of_terms);
  }

 private:
  T* gram(const Matrix& m, int64_t task, int64_t channels) {
    const Range all{0, m.rows.size};
    T* out = gram_memory_.zeros(all.count * all.count);
    multiplier_.add(m, all, m, all, {task * channels, channels}, out, all.count);
    return out;
  }

  const Conv& conv_;
  const Grid& grid_;
  const Matrix x_, g_;
  const int64_t stride_;
  std::vector<int64_t> pixel_at_;
  std::vector<const T*> sources_;
  Scratch<T> padded_memory_, gram_memory_, weight_memory_;
  T* padded_ = nullptr;
  Multiplier<T> multiplier_;
};

}  // namespace

void conv_grads(const Tensor& inputs, const Tensor& grad_outputs, const ConvGeometry& geometry,
                const Tensor& out, int threads) {
  const Conv conv(inputs, grad_outputs, geometry);
  const int64_t size = conv.filters * conv.channels * conv.grid.taps.size();
  with_compute_type({out}, [&](auto zero) {
    using T = decltype(zero);
    parallel(conv.tasks, conv.work, threads, [&](Tasks tasks) {
      GradientWorker<T> worker(conv);
      for (int64_t task; tasks.next(task);) worker(task, out.as<T>() + task * size);
    });
  });
}

void conv_sq_norm(const Tensor& inputs, const Tensor& grad_outputs, const ConvGeometry& geometry,
                  const Tensor& out, int threads) {
  const Conv conv(inputs, grad_outputs, geometry);
  std::vector<double> sq_norms(conv.tasks);
  with_compute_type({inputs, grad_outputs}, [&](auto zero) {
    parallel(conv.tasks, conv.work, threads, [&](Tasks tasks) {
      NormWorker<decltype(zero)> worker(conv);
      NormWorker<double> careful(conv);
      for (int64_t task; tasks.next(task);) {
        if (!worker(task, sq_norms[task])) careful(task, sq_norms[task]);
      }
    });
  });
  for (int64_t b = 0; b < out.shape[0]; ++b) {
    out.as<double>()[b] = sum(sq_norms.data() + b * geometry.groups, geometry.groups);
  }
}

}  // namespace pk
