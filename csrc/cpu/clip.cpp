// Per-example clipping of stored gradients, with one trip to main memory where the cache allows.
#include "kernels.h"
#include "noise.h"
#include "norms.h"
#include "parallel.h"

namespace pk {
namespace {

// The last-level cache should hold two groups of examples, the one being added and the one being
// measured, and the sums.
constexpr int64_t kGroupBytes = 8 << 20;

// Two rows of this size and their sum stay in L2, which on a Xeon is the only cache that one core
// reads faster than main memory.
constexpr int64_t kShortBytes = 512 << 10;

// The norm of a row times `scale`, for values whose own squares leave double's range.
double scaled_norm(const Matrices& grads, int64_t row, double scale) {
  double buffer[Pieces::kMost], total = 0;
  for (const Matrix& m : grads) {
    for (int64_t col = 0; col < m.cols.size; col += Pieces::kMost) {
      const int64_t count = std::min(Pieces::kMost, m.cols.size - col);
      const double* x = m.read(row, col, count, buffer);
      total +=
          reduce<double>(count, [=](auto read) { return (read(x) * scale) * (read(x) * scale); });
    }
  }
  return std::sqrt(total);
}

// total += the weighted rows of `cached`, and sq_norms += those of `fresh`, in one loop, so that
// the first runs while the second waits on main memory. Fewer than four rows are cut into
// segments, to keep four streams in flight. Returns how many columns it covered.
template <int Rows, class T>
int64_t add_and_measure(const T* const* cached, const T* factors, T* total, const T* const* fresh,
                        double* sq_norms, int64_t length) {
  constexpr int W = kLanes<T>, kSegments = 4 / Rows;
  const int64_t segment = length / (kSegments * W) * W;
  Vec<T> weights[Rows];
  for (int r = 0; r < Rows; ++r) weights[r] = splat(factors[r]);
  for (int64_t i = 0; i < segment;) {
    Vec<T> parts[4] = {};  // 16 roundings and then the lanes', as in `reduce_rows`
    for (const int64_t end = std::min(segment, i + 16 * W); i < end; i += W) {
      PK_UNROLL for (int s = 0; s < kSegments; ++s) {
        const int64_t at = s * segment + i;
        Vec<T> added = {};
        PK_UNROLL for (int r = 0; r < Rows; ++r) {
          __builtin_prefetch(fresh[r] + at + 8 * W);
          const Vec<T> value = load(fresh[r] + at);
          parts[s * Rows + r] += value * value;
          added += weights[r] * load(cached[r] + at);
        }
        store(total + at, load(total + at) + added);
      }
    }
    T sums[4];
    store_sums(sums, parts);
    PK_UNROLL for (int k = 0; k < 4; ++k) sq_norms[k % Rows] += sums[k];
  }
  return kSegments * segment;
}

template <class T>
class Clipper {
 public:
  // The sums are formed times `gain`, a power of two.
  Clipper(const Tensors& grads, double max_norm, double gain, double std, const Key& key,
          const Tensors& sums, int threads)
      : grads_(as_matrices(grads, 1)),
        sums_(as_matrices(sums, 0)),
        pieces_(grads_, Pieces::kLong),
        most_(std::min(Pieces::kLong, round_up(pieces_.width, 16))),
        batch_(grads[0].shape[0]),
        // The margin exceeds the worst rounding of the norm, the factor and their product.
        limit_(max_norm * gain * (1 - (std::is_same_v<T, float> ? 0x1p-20 : 0x1p-44))),
        gain_(gain),
        std_(std * gain),
        key_(key),
        threads_(threads) {}

  void run() {
    const bool is_short = pieces_.width <= kShortBytes / int64_t(sizeof(T));
    is_short&& batch_ >= 2 * slab_rows() ? by_rows() : by_columns();
  }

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

  // At least; a long slab's own sum is written to main memory, and must be worth that.
  int64_t slab_rows() const { return pieces_.width <= 2 * Pieces::kLong ? 16 : 64; }

  // Short rows: each task clips a slab of examples into a sum of its own.
  void by_rows() {
    const int64_t width = pieces_.width, stride = round_up(width, 16);
    const int64_t slabs = std::min<int64_t>(batch_ / slab_rows(), 32);
    Scratch<T> scratch;
    T* partial = scratch.reserve(slabs * stride);
    parallel(slabs, double(batch_) * (width + 16), threads_, [&](Tasks tasks) {
      Scratch<T> memory;
      for (int64_t slab; tasks.next(slab);) {
        T* total = partial + slab * stride;
        std::fill_n(total, width, T{});
        const int64_t first = batch_ * slab / slabs, end = batch_ * (slab + 1) / slabs;
        width < kNarrow ? clip_narrow(first, end, total)
                        : clip_rows(first, end, total, memory.reserve(4 * most_));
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

  void clip_rows(int64_t first, int64_t end, T* total, T* buffers) const {
    constexpr int64_t kMostRows = 64;
    const int64_t fitting = Pieces::kMost / (pieces_.width + 1) / 4 * 4;
    const int64_t step =
        pieces_.width > Pieces::kLong ? 1 : std::clamp<int64_t>(fitting, 4, kMostRows);
    double sq_norms[kMostRows] = {};
    T factors[kMostRows];
    for (int64_t p = 0; p < pieces_.size; ++p)
      measure(pieces_[p], first, std::min(step, end - first), sq_norms, buffers);
    for (; first < end; first += step) {
      const int64_t count = std::min(step, end - first);
      const int64_t coming = std::min(step, end - first - count);
      find_factors(sq_norms, first, count, factors);
      std::fill_n(sq_norms, count, 0.0);
      for (int64_t p = 0; p < pieces_.size; ++p) {
        const Piece piece = pieces_[p];
        advance(piece, first, count, coming, factors, total + piece.position, sq_norms, buffers);
      }
    }
  }

  // Rows too short to fill a vector are turned on their side, an example to each lane.
  void clip_narrow(int64_t first, int64_t end, T* total) const {
    constexpr int64_t kBand = 256;
    alignas(64) T columns[kNarrow][kBand], factors[kBand];
    alignas(64) double sq_norms[kBand];
    Matrices sideways;
    for (const Matrix& m : grads_) sideways.push_back(m.transposed());
    for (; first < end; first += kBand) {
      const int64_t count = std::min(kBand, end - first);
      std::fill_n(sq_norms, count, 0.0);
      int64_t width = 0;
      for (const Matrix& m : sideways) {
        for (int64_t c = 0; c < m.rows.size; ++c) {
          T* x = columns[width++];
          m.copy(c, first, count, x);
          for (int64_t r = 0; r < count; ++r) sq_norms[r] += double(x[r]) * x[r];
        }
      }
      find_factors(sq_norms, first, count, factors);
      for (int64_t c = 0; c < width; ++c) {
        total[c] += reduce<T>(count, [&](auto read) {
          const auto term = read(factors) * read(columns[c]);
          return read(factors) == 0 ? decltype(term){} : term;
        });
      }
    }
  }

  // Long rows: measuring a group of examples brings it into the last-level cache, and it is added
  // from there while the next group is measured.
  void by_columns() {
    const int64_t fitting = kGroupBytes / std::max<int64_t>(1, pieces_.width * sizeof(T));
    // Rows too long for the cache are read twice anyway, and one group writes the sums only once.
    const int64_t group =
        fitting && fitting < batch_ ? (fitting >= 4 ? fitting / 4 * 4 : fitting) : batch_;
    const auto holds = [](const Matrix& m) { return m.holds<T>(); };
    const bool in_place = std::all_of(sums_.begin(), sums_.end(), holds);
    Scratch<T> scratch;
    T* running = group < batch_ && !in_place ? scratch.reserve(pieces_.width) : nullptr;
    std::vector<double> parts(pieces_.size * group), sq_norms(group);
    std::vector<T> factors(group);
    bool backwards = true;
    const auto each_piece = [&](auto body) {
      backwards = !backwards;  // the freshest in the cache first
      parallel(pieces_.size, (group + 8.0) * pieces_.width, threads_, [&](Tasks tasks) {
        Scratch<T> memory;
        T* buffers = memory.reserve(5 * most_);
        for (int64_t task; tasks.next(task);) {
          const int64_t p = backwards ? pieces_.size - 1 - task : task;
          std::fill_n(parts.data() + p * group, group, 0.0);
          body(pieces_[p], parts.data() + p * group, buffers);
        }
      });
    };

    each_piece([&](const Piece& piece, double* own, T* buffers) {
      measure(piece, 0, group, own, buffers);
    });
    int64_t first = 0;
    do {
      const int64_t count = std::min(group, batch_ - first), next = first + count;
      for (int64_t r = 0; r < count; ++r) {
        long double sq_norm = 0;
        for (int64_t p = 0; p < pieces_.size; ++p) sq_norm += parts[p * group + r];
        sq_norms[r] = sq_norm;
      }
      find_factors(sq_norms.data(), first, count, factors.data());
      each_piece([&](const Piece& piece, double* own, T* buffers) {
        T* total = in_place  ? sums_[piece.matrix].template at<T>(0, piece.col)
                   : running ? running + piece.position
                             : buffers + 4 * most_;
        if (first == 0) std::fill_n(total, piece.count, T{});
        const int64_t coming = std::min(group, batch_ - next);
        advance(piece, first, count, coming, factors.data(), total, own, buffers);
        if (next == batch_) finish(piece, total);
      });
      first = next;
    } while (first < batch_);
  }

  // Adds `count` rows from `first` on, and measures the `coming` ones after them.
  void advance(const Piece& piece, int64_t first, int64_t count, int64_t coming, const T* factors,
               T* total, double* sq_norms, T* buffers) const {
    const int64_t paired = piece.count >= 32 * kLanes<T> ? coming : 0, next = first + count;
    for (int64_t r = 0, size; r < paired; r += size) {
      size = paired - r >= 4 ? 4 : paired - r >= 2 ? 2 : 1;
      overlap(piece, first + r, next + r, size, factors + r, total, sq_norms + r, buffers);
    }
    add(piece, first + paired, count - paired, factors + paired, total, buffers);
    measure(piece, next + paired, coming - paired, sq_norms + paired, buffers);
  }

  // Adds one, two or four rows from `first` on, and measures as many from `next` on.
  void overlap(Piece piece, int64_t first, int64_t next, int64_t count, const T* factors, T* total,
               double* sq_norms, T* buffers) const {
    const Matrix& m = grads_[piece.matrix];
    if (m.direct<T>(first, piece.col, piece.count) && !std::count(factors, factors + count, T{})) {
      const T *cached[4], *fresh[4];
      for (int64_t r = 0; r < count; ++r)
        cached[r] = m.at<T>(first + r, piece.col), fresh[r] = m.at<T>(next + r, piece.col);
      const auto both = count == 4   ? add_and_measure<4, T>
                        : count == 2 ? add_and_measure<2, T>
                                     : add_and_measure<1, T>;
      const int64_t done = both(cached, factors, total, fresh, sq_norms, piece.count);
      piece.col += done, piece.count -= done, total += done;
    }
    if (piece.count == 0) return;
    add(piece, first, count, factors, total, buffers);
    measure(piece, next, count, sq_norms, buffers);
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

  void find_factors(const double* sq_norms, int64_t first, int64_t count, T* factors) const {
    const double limit = limit_, gain = gain_;
    for (int64_t r = 0; r < count; ++r) factors[r] = std::min(gain, limit / std::sqrt(sq_norms[r]));
    for (int64_t r = 0; r < count; ++r) {
      if (!in_range<T>(sq_norms[r])) factors[r] = careful_factor(first + r);
    }
  }

  __attribute__((noinline)) double careful_factor(int64_t row) const {
    double sq_norm = 0;
    for (const Matrix& m : grads_) sq_norm += row_sq_norm<double>(m, row);
    const bool fits = std::is_same_v<T, float> || in_range<double>(sq_norm);
    const double scale = fits ? 1 : sq_norm > 1 ? 0x1p-600 : 0x1p600;
    const double norm = fits ? std::sqrt(sq_norm) : scaled_norm(grads_, row, scale);
    return std::isfinite(norm) && norm > 0 ? std::min(gain_, limit_ * scale / norm) : 0;
  }

  void finish(const Piece& piece, T* total) const {
    const Matrix& out = sums_[piece.matrix];
    add_noise_at(total, piece.count, piece.position, std_, 1 / gain_, key_);
    out.write(0, piece.col, piece.count, total);
  }

  const Matrices grads_, sums_;
  const Pieces pieces_;
  const int64_t most_, batch_;
  const double limit_, gain_, std_;
  const Key& key_;
  const int threads_;
};

}  // namespace

void clip_and_noise(const Tensors& grads, double max_norm, double gain, double std, const Key& key,
                    const Tensors& sums, int threads) {
  with_compute_type(grads, [&](auto zero) {
    Clipper<decltype(zero)>(grads, max_norm, gain, std, key, sums, threads).run();
  });
}

void weighted_sums(const Tensors& grads, const Tensor& factors, const Tensors& sums, int threads) {
  const Key none{};
  with_compute_type(grads, [&](auto zero) {
    Clipper<decltype(zero)>(grads, 1, 1, 0, none, sums, threads).run(factors.as<double>());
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
