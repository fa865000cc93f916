// Per-example clipping of stored gradients, with one trip to main memory where the cache allows.
#include "kernels.h"
#include "noise.h"
#include "norms.h"
#include "parallel.h"

namespace pk {
namespace {

// The norm by a second pass that can neither overflow nor underflow.
double rescaled_norm(const Matrices& grads, int64_t row, bool large) {
  const double scale = large ? 0x1p-600 : 0x1p600;
  double buffer[Pieces::kMost], total = 0;
  for (const Matrix& m : grads) {
    for (int64_t col = 0; col < m.cols.size; col += Pieces::kMost) {
      const int64_t count = std::min(Pieces::kMost, m.cols.size - col);
      const double* x = m.read(row, col, count, buffer);
      total +=
          reduce<double>(count, [=](auto read) { return (read(x) * scale) * (read(x) * scale); });
    }
  }
  return std::sqrt(total) / scale;
}

template <class T>
class Clipper {
 public:
  Clipper(const Tensors& grads, double max_norm, double std, const Key& key, const Tensors& sums,
          int threads)
      : grads_(as_matrices(grads, 1)),
        sums_(as_matrices(sums, 0)),
        pieces_(grads_, Pieces::kLong),
        most_(std::min(Pieces::kLong, round_up(pieces_.width, 16))),
        batch_(grads[0].shape[0]),
        // The margin exceeds the worst rounding of the norm, the factor and their product.
        limit_(max_norm * (1 - (std::is_same_v<T, float> ? 0x1p-20 : 0x1p-44))),
        std_(std),
        key_(key),
        threads_(threads) {}

  void run() { pieces_.width <= 2 * Pieces::kLong&& batch_ >= 32 ? by_rows() : by_columns(); }

  void run(const double* given) {
    const std::vector<T> factors(given, given + batch_);
    parallel(pieces_.size, double(batch_) * pieces_.width, threads_, [&](Tasks tasks) {
      Scratch<T> memory;
      T *total = memory.reserve(5 * most_), *buffers = total + most_;
      for (int64_t p; tasks.next(p);) {
        const Piece piece = pieces_[p];
        std::fill_n(total, piece.count, T{});
        add(piece, 0, batch_, factors.data(), total, buffers);
        finish(piece, total);
      }
    });
  }

 private:
  using Piece = Pieces::Piece;

  // Short rows: each task clips a slab of examples into a sum of its own, a few rows at a time.
  void by_rows() {
    constexpr int64_t kMostRows = 64;
    const int64_t width = pieces_.width, stride = round_up(width, 16);
    const int64_t slabs = std::min<int64_t>(batch_ / 16, 32);
    const int64_t step = std::clamp<int64_t>(Pieces::kMost / (width + 1) / 4 * 4, 4, kMostRows);
    Scratch<T> scratch;
    T* partial = scratch.reserve(slabs * stride);
    parallel(slabs, double(batch_) * (width + 16), threads_, [&](Tasks tasks) {
      Scratch<T> memory;
      T* buffers = memory.reserve(4 * most_);
      for (int64_t slab; tasks.next(slab);) {
        T* total = partial + slab * stride;
        std::fill_n(total, width, T{});
        const int64_t end = batch_ * (slab + 1) / slabs;
        for (int64_t first = batch_ * slab / slabs; first < end; first += step) {
          const int64_t count = std::min(step, end - first);
          double sq_norms[kMostRows];
          T factors[kMostRows];
          std::fill_n(sq_norms, count, 0.0);
          for (int64_t p = 0; p < pieces_.size; ++p)
            measure(pieces_[p], first, count, sq_norms, buffers);
          for (int64_t r = 0; r < count; ++r) factors[r] = factor(sq_norms[r], first + r);
          for (int64_t p = 0; p < pieces_.size; ++p) {
            const Piece piece = pieces_[p];
            add(piece, first, count, factors, total + piece.position, buffers);
          }
        }
      }
    });
    parallel_for(pieces_.size, 8.0 * width, threads_, [&](int64_t p) {
      const Piece piece = pieces_[p];
      T* total = partial + piece.position;
      for (int64_t slab = 1; slab < slabs; ++slab) {
        for (int64_t i = 0; i < piece.count; ++i) total[i] += total[slab * stride + i];
      }
      finish(piece, total);
    });
  }

  // Long rows: measuring a group of examples brings it into the last-level cache, and it is added
  // from there.
  void by_columns() {
    const int64_t fitting = kGroupBytes / std::max<int64_t>(1, pieces_.width * sizeof(T)) / 4 * 4;
    // Rows too long for the cache are read twice anyway, and one group writes the sums only once.
    const int64_t group = fitting && fitting < batch_ ? fitting : batch_;
    const auto holds = [](const Matrix& m) { return m.holds<T>(); };
    const bool in_place = std::all_of(sums_.begin(), sums_.end(), holds);
    Scratch<T> scratch;
    T* running = group < batch_ && !in_place ? scratch.reserve(pieces_.width) : nullptr;
    std::vector<double> sq_norms(pieces_.size * group);
    std::vector<T> factors(group);
    const auto each_piece = [&](auto body) {
      parallel(pieces_.size, (group + 8.0) * pieces_.width, threads_, [&](Tasks tasks) {
        Scratch<T> memory;
        T* buffers = memory.reserve(5 * most_);
        for (int64_t p; tasks.next(p);) body(p, buffers);
      });
    };

    int64_t first = 0;
    do {
      const int64_t count = std::min(group, batch_ - first);
      std::fill(sq_norms.begin(), sq_norms.end(), 0.0);
      each_piece([&](int64_t p, T* buffers) {
        measure(pieces_[p], first, count, sq_norms.data() + p * group, buffers);
      });
      for (int64_t r = 0; r < count; ++r) {
        long double sq_norm = 0;
        for (int64_t p = 0; p < pieces_.size; ++p) sq_norm += sq_norms[p * group + r];
        factors[r] = factor(sq_norm, first + r);
      }
      each_piece([&](int64_t p, T* buffers) {
        const Piece piece = pieces_[pieces_.size - 1 - p];  // the freshest in the cache first
        T* total = in_place  ? sums_[piece.matrix].template at<T>(0, piece.col)
                   : running ? running + piece.position
                             : buffers + 4 * most_;
        if (first == 0) std::fill_n(total, piece.count, T{});
        add(piece, first, count, factors.data(), total, buffers);
        if (first + count == batch_) finish(piece, total);
      });
      first += count;
    } while (first < batch_);
  }

  void measure(const Piece& piece, int64_t first, int64_t count, double* sq_norms,
               T* buffers) const {
    by_fours(count, [&](int64_t start, auto how_many) {
      constexpr int size = decltype(how_many)::value;
      const T* rows[size];
      for (int r = 0; r < size; ++r) rows[r] = read(first + start + r, piece, buffers + r * most_);
      reduce_rows<T, size>(piece.count, sq_norms + start,
                           [&](auto value, int r) { return value(rows[r]) * value(rows[r]); });
    });
  }

  void add(const Piece& piece, int64_t first, int64_t count, const T* factors, T* __restrict total,
           T* buffers) const {
    const int64_t length = piece.count;
    const T* rows[4];
    T weights[4];
    int held = 0;
    for (int64_t r = 0; r < count; ++r) {
      if (factors[r] == 0) continue;  // 0 * NaN would poison the sum
      rows[held] = read(first + r, piece, buffers + held * most_), weights[held] = factors[r];
      if (++held < 4) continue;
      for (int64_t i = 0; i < length; ++i) {
        total[i] += (weights[0] * rows[0][i] + weights[1] * rows[1][i]) +
                    (weights[2] * rows[2][i] + weights[3] * rows[3][i]);
      }
      held = 0;
    }
    for (int r = 0; r < held; ++r) {
      for (int64_t i = 0; i < length; ++i) total[i] += weights[r] * rows[r][i];
    }
  }

  PK_INLINE const T* read(int64_t row, const Piece& piece, T* buffer) const {
    return grads_[piece.matrix].read(row, piece.col, piece.count, buffer);
  }

  PK_INLINE T factor(double sq_norm, int64_t row) const {
    const double norm = in_range<T>(sq_norm) ? std::sqrt(sq_norm) : careful_norm(row);
    if (!std::isfinite(norm) || norm == 0) return 0;
    const T result = std::min(1.0, limit_ / norm);
    // A subnormal factor has too few digits for the margin to cover its rounding.
    return result < std::numeric_limits<T>::min() ? std::nextafter(result, T{}) : result;
  }

  __attribute__((noinline)) double careful_norm(int64_t row) const {
    double sq_norm = 0;
    for (const Matrix& m : grads_) sq_norm += row_sq_norm<double>(m, row);
    if (std::is_same_v<T, float> || in_range<double>(sq_norm)) return std::sqrt(sq_norm);
    return rescaled_norm(grads_, row, sq_norm > 1);
  }

  void finish(const Piece& piece, T* total) const {
    const Matrix& out = sums_[piece.matrix];
    add_noise_at(total, piece.count, piece.position, std_, 1, key_);
    out.write(0, piece.col, piece.count, total);
  }

  static constexpr int64_t kGroupBytes = 16 << 20;

  const Matrices grads_, sums_;
  const Pieces pieces_;
  const int64_t most_, batch_;
  const double limit_, std_;
  const Key& key_;
  const int threads_;
};

}  // namespace

void clip_and_noise(const Tensors& grads, double max_norm, double std, const Key& key,
                    const Tensors& sums, int threads) {
  with_compute_type(grads, [&](auto zero) {
    Clipper<decltype(zero)>(grads, max_norm, std, key, sums, threads).run();
  });
}

void weighted_sums(const Tensors& grads, const Tensor& factors, const Tensors& sums, int threads) {
  with_compute_type(grads, [&](auto zero) {
    Clipper<decltype(zero)>(grads, 1, 0, Key{}, sums, threads).run(factors.as<double>());
  });
}

void sq_norms(const Tensors& grads, const Tensor& out, int threads) {
  const Matrices rows = as_matrices(grads, 1);
  const int64_t batch = out.shape[0];
  with_compute_type(grads, [&](auto zero) {
    parallel_for(batch, double(batch) * Pieces(rows).width, threads, [&](int64_t b) {
      double total = 0;
      for (const Matrix& m : rows) total += checked_row_sq_norm<decltype(zero)>(m, b);
      out.as<double>()[b] = total;
    });
  });
}

}  // namespace pk
