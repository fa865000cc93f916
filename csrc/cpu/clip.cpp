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
      total += reduce<double>(count, [=](auto read) { return (read(x) * scale) * (read(x) * scale); });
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
        pieces_(grads_),
        batch_(grads[0].shape[0]),
        // The margin exceeds the worst rounding of the norm, the factor and their product.
        limit_(max_norm * (1 - (std::is_same_v<T, float> ? 0x1p-20 : 0x1p-44))),
        std_(std),
        key_(key),
        threads_(threads) {}

  void run() { pieces_.width <= 8 * Pieces::kMost && batch_ >= 32 ? by_rows() : by_columns(); }

 private:
  // Short rows: each task clips a slab of examples into a sum of its own.
  void by_rows() {
    const int64_t width = pieces_.width, stride = round_up(width, 16);
    const int64_t slabs = std::min<int64_t>(batch_ / 16, 32);
    Scratch<T> scratch;
    T* partial = scratch.reserve(slabs * stride);
    parallel_for(slabs, double(batch_) * (width + 16), threads_, [&](int64_t slab) {
      T buffer[Pieces::kMost], factors[64];
      T* total = partial + slab * stride;
      std::fill_n(total, width, T{});
      // Several rows at once, so that their square roots and divisions overlap.
      const int64_t step = std::clamp<int64_t>(Pieces::kMost / (width + 1), 1, 64);
      const int64_t end = batch_ * (slab + 1) / slabs;
      for (int64_t first = batch_ * slab / slabs; first < end; first += step) {
        const int64_t count = std::min(step, end - first);
        for (int64_t r = 0; r < count; ++r) {
          double sq_norm = 0;
          for (const Matrix& m : grads_) sq_norm += row_sq_norm<T>(m, first + r);
          factors[r] = factor(sq_norm, first + r);
        }
        for (int64_t p = 0; p < pieces_.size; ++p) {
          const auto piece = pieces_[p];
          for (int64_t r = 0; r < count; ++r) {
            add(total + piece.position, factors[r], read(first + r, piece, buffer), piece.count);
          }
        }
      }
    });
    parallel_for(pieces_.size, 8.0 * width, threads_, [&](int64_t p) {
      const auto piece = pieces_[p];
      T* total = partial + piece.position;
      for (int64_t slab = 1; slab < slabs; ++slab) add(total, 1, total + slab * stride, piece.count);
      finish(piece, total);
    });
  }

  // Long rows: each sweep over the columns measures one group of examples, which brings it into
  // the last-level cache, and adds the group before it from there.
  void by_columns() {
    const int64_t row_bytes = std::max<int64_t>(1, pieces_.width * sizeof(T));
    // Rows too long for the cache are read twice anyway: one group keeps the sums in L1.
    const int64_t group = row_bytes > kGroupBytes ? batch_ : std::min(batch_, kGroupBytes / row_bytes);
    const int64_t groups = batch_ ? ceil_div(batch_, group) : 0;
    const bool in_place = std::all_of(sums_.begin(), sums_.end(), [](auto& m) { return m.template holds<T>(); });
    Scratch<T> scratch;
    T* running = groups > 1 && !in_place ? scratch.reserve(pieces_.width) : nullptr;
    std::vector<double> sq_norms(pieces_.size * group);
    std::vector<T> factors;

    for (int64_t sweep = 0; sweep <= groups; ++sweep) {
      const int64_t next = sweep * group, measured = std::clamp<int64_t>(batch_ - next, 0, group);
      const int64_t added = factors.size();
      parallel_for(pieces_.size, (group + 8.0) * pieces_.width, threads_, [&](int64_t p) {
        const auto piece = pieces_[p];
        T own[Pieces::kMost], old_buffer[Pieces::kMost], new_buffer[Pieces::kMost];
        T* total = in_place ? sums_[piece.matrix].template at<T>(0, piece.col)
                   : running ? running + piece.position
                             : own;
        if (sweep == std::min<int64_t>(1, groups)) std::fill_n(total, piece.count, T{});
        for (int64_t r = 0; r < std::max(added, measured); ++r) {
          const T* old = r < added && factors[r] ? read(next - group + r, piece, old_buffer) : nullptr;
          const T* fresh = r < measured ? read(next + r, piece, new_buffer) : nullptr;
          if (old && fresh) {
            sq_norms[p * group + r] = add_and_measure(total, factors[r], old, fresh, piece.count);
          } else if (old) {
            add(total, factors[r], old, piece.count);
          } else if (fresh) {
            sq_norms[p * group + r] = dot(fresh, fresh, piece.count);
          }
        }
        if (sweep == groups) finish(piece, total);
      });
      factors.resize(measured);
      for (int64_t r = 0; r < measured; ++r) {
        long double sq_norm = 0;
        for (int64_t p = 0; p < pieces_.size; ++p) sq_norm += sq_norms[p * group + r];
        factors[r] = factor(sq_norm, next + r);
      }
    }
  }

  PK_INLINE const T* read(int64_t row, const Pieces::Piece& piece, T* buffer) const {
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

  // Skips a zero factor, since 0 * NaN would poison the sum.
  static PK_INLINE void add(T* __restrict total, T factor, const T* values, int64_t count) {
    if (factor == 0) return;
    for (int64_t i = 0; i < count; ++i) total[i] += factor * values[i];
  }

  // One loop for both, so that the cache traffic of the sum hides behind the reads from memory.
  static double add_and_measure(T* total, T factor, const T* old, const T* fresh, int64_t count) {
    constexpr int64_t kRun = 64 * kLanes<T>;
    double sq_norm = 0;
    int64_t i = 0;
    while (i + kRun <= count) {
      Vec<T> part[4] = {};
      for (const int64_t end = i + kRun; i < end;) {
        __builtin_prefetch(fresh + i + 512), __builtin_prefetch(fresh + i + 528);
        PK_UNROLL for (int k = 0; k < 4; ++k, i += kLanes<T>) {
          part[k] += load(fresh + i) * load(fresh + i);
          store(total + i, load(total + i) + factor * load(old + i));
        }
      }
      sq_norm += sum((part[0] + part[1]) + (part[2] + part[3]));
    }
    add(total + i, factor, old + i, count - i);
    return sq_norm + dot(fresh + i, fresh + i, count - i);
  }

  void finish(const Pieces::Piece& piece, T* total) const {
    const Matrix& out = sums_[piece.matrix];
    add_noise_at(total, piece.count, piece.position, out.dtype, std_, 1, key_);
    out.write(0, piece.col, piece.count, total);
  }

  static constexpr int64_t kGroupBytes = 6 << 20;

  const Matrices grads_, sums_;
  const Pieces pieces_;
  const int64_t batch_;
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
