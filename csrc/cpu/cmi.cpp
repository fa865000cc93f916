// The power-transformed conditional mutual information and its gradient, one class and four powers
// at a time, so that a small class stays in L1 and no probability is computed twice.
#include "elementary.h"
#include "kernels.h"
#include "matrix.h"
#include "parallel.h"

namespace pk {
namespace {

// The samples of each class that takes part. With its own centroid a lone sample has no divergence.
std::vector<std::vector<int64_t>> group_by_class(const CmiInputs& in) {
  std::vector<std::vector<int64_t>> classes(in.logits.shape[1]);
  for (int64_t b = 0; b < in.logits.shape[0]; ++b)
    classes.at(in.labels.as<int64_t>()[b]).push_back(b);
  const size_t least = in.log_centroids ? 1 : 2;
  const auto idle = [=](const auto& members) { return members.size() < least; };
  classes.erase(std::remove_if(classes.begin(), classes.end(), idle), classes.end());
  return classes;
}

// ln(mean of exp(omega * value)) / omega, of values that arrive a few at a time.
class SmoothMax {
 public:
  explicit SmoothMax(double omega) : omega_(omega) {}

  // Replaces the values by their weights, and returns what earlier weights must be multiplied by.
  double add(double* values, int count) {
    const double top = *std::max_element(values, values + count);
    double shrink = 0;
    if (count_ == 0 || top > top_) {
      if (count_) shrink = std::expm1(omega_ * (top_ - top));
      excess_ += shrink * total();
      top_ = top;
    }
    for (int k = 0; k < count; ++k) {
      const double excess = values[k] == top_ ? 0 : std::expm1(omega_ * (values[k] - top_));
      excess_ += excess, values[k] = 1 + excess;
    }
    count_ += count;
    return 1 + shrink;
  }

  double total() const { return excess_ + count_; }
  double value() const { return top_ + std::log1p(excess_ / count_) / omega_; }

 private:
  const double omega_;
  double top_ = 0, excess_ = 0;  // summed as exp - 1, which stays accurate for a tiny omega
  int64_t count_ = 0;
};

// The usual powers rise evenly, and each one's exps are then the last one's times a fixed row.
template <class T>
T even_spacing(const double* powers, int64_t count) {
  const double spacing = count > 4 ? (powers[count - 1] - powers[0]) / (count - 1) : 0;
  for (int64_t i = 0; i < count; ++i) {
    const double error = std::abs(powers[0] + i * spacing - powers[i]);
    if (error > 4 * std::numeric_limits<T>::epsilon() * powers[i]) return 0;
  }
  return std::max(spacing, 0.0);
}

// Given: whether the centroids are, rather than the class's own.
template <class T, bool Given>
class ClassWorker {
 public:
  ClassWorker(const CmiInputs& in, double omega, T* grad)
      : in_(in),
        logits_(in.logits, 1),
        classes_(logits_.cols.size),
        width_(round_up(classes_, W)),
        stride_(7 * width_ + round_up(8, W)),
        log_q_(scratch_.zeros(5 * width_)),
        real_(log_q_ + 4 * width_),
        spacing_(even_spacing<T>(in.powers.as<double>(), in.powers.shape[0])),
        omega_(omega),
        grad_(grad) {
    std::fill_n(real_, classes_, T(1));
  }

  // The class's share of R. Fills in its rows of the gradient, if there is one.
  double operator()(const std::vector<int64_t>& members) {
    const int64_t size = members.size(), batch = logits_.rows.size;
    memory_ = samples_.reserve(size * stride_);
    for (int64_t m = 0; m < size; ++m) prepare(members[m], sample(m));
    SmoothMax worst(omega_);
    by_fours(in_.powers.shape[0], [&](int64_t first, auto how_many) {
      take_powers<decltype(how_many)::value>(members, first, worst);
    });
    const T scale = 1 / (worst.total() * batch);
    for (int64_t m = 0; grad_ && m < size; ++m) {
      const T* from = sample(m).grad;
      T* to = grad_ + members[m] * classes_;
      for (int64_t c = 0; c < classes_; ++c) to[c] = from[c] * scale;
    }
    return worst.value() * size / batch;
  }

 private:
  static constexpr int W = kLanes<T>;
  // Exact exponentials at every so many powers stop the products' roundings from piling up.
  static constexpr int64_t kExactEvery = 16;
  // A masked logit's stand-in, which stays finite and negligible at every power.
  static constexpr T kFloor = -1e30;

  struct Sample {
    T* shifted;  // the logits less their maximum, which serves every power
    T *steps, *grad;
    T* exps;  // [width / W, 4 powers, W], not normalised; one power alone uses the last place
    T *inverse_sums, *means;
  };

  PK_INLINE Sample sample(int64_t m) const {
    T *z = memory_ + m * stride_, *sums = z + 7 * width_;
    return {z, z + width_, z + 2 * width_, z + 3 * width_, sums, sums + 4};
  }

  template <int N>
  static PK_INLINE int64_t at(int64_t c, int k) {
    return 4 * c + (4 - N + k) * W;
  }

  void prepare(int64_t b, const Sample sample) const {
    T* z = sample.shifted;
    constexpr T kLowest = std::numeric_limits<T>::lowest();
    store(z + width_ - W, splat(-std::numeric_limits<T>::infinity()));
    logits_.copy(b, 0, classes_, z);
    Vec<T> tops = splat(kLowest);
    for (int64_t c = 0; c < width_; c += W) tops = load(z + c) > tops ? load(z + c) : tops;
    T top = kLowest;
    for (int lane = 0; lane < W; ++lane) top = std::max<T>(top, tops[lane]);
    for (int64_t c = 0; c < width_; c += W) {
      const Vec<T> gap = load(z + c) - top, floored = gap < kFloor ? splat(kFloor) : gap;
      store(z + c, floored), store(sample.grad + c, Vec<T>{});
      if (!spacing_) continue;
      Vec<T> step[] = {floored * spacing_};
      exp_nonpositive(step);
      store(sample.steps + c, step[0]);
    }
  }

  template <int N>
  void take_powers(const std::vector<int64_t>& members, int64_t first, SmoothMax& worst) {
    const int64_t size = members.size();
    T powers[N];
    std::copy_n(in_.powers.as<double>() + first, N, powers);
    // A class's mean KL is the mean of `term` under p, less the mean log of the sums. One log of
    // their product stands for many.
    double products[N], totals[N] = {};
    std::fill_n(products, N, 1.0);
    for (int64_t m = 0; m < size; ++m) {
      T sums[N];
      exponentiate(sample(m), powers, first % kExactEvery == 0, sums);
      for (int k = 0; k < N; ++k) sample(m).inverse_sums[k] = 1 / sums[k], products[k] *= sums[k];
      if (m % 16 < 15 && m + 1 < size) continue;
      for (int k = 0; k < N; ++k) totals[k] -= std::log(products[k]), products[k] = 1;
    }
    Given ? load_centroids<N>(in_.labels.as<int64_t>()[members[0]], first)
          : average_centroids<N>(size);
    for (int64_t m = 0; m < size; ++m) {
      const Sample own = sample(m);
      Vec<T> weighted[N] = {};
      for (int64_t c = 0; c < width_; c += W) {
        const Vec<T> z = load(own.shifted + c);
        PK_UNROLL for (int k = 0; k < N; ++k) {
          const Vec<T> e = load(own.exps + at<N>(c, k));
          weighted[k] += e * term(e, z, powers[k], k, c);
        }
      }
      T means[N];
      store_sums(means, weighted);
      for (int k = 0; k < N; ++k) totals[k] += own.means[k] = means[k] * own.inverse_sums[k];
    }
    for (double& total : totals) total /= size;
    const T fade = negligible_to_zero(worst.add(totals, N));
    T slopes[N];
    for (int k = 0; k < N; ++k) slopes[k] = negligible_to_zero(totals[k]) * powers[k];
    for (int64_t m = 0; grad_ && m < size; ++m) add_gradient(sample(m), powers, slopes, fade);
  }

  static PK_INLINE T negligible_to_zero(double weight) {
    return weight < std::numeric_limits<T>::epsilon() / 4096 ? 0 : weight;
  }

  // ln(e / Q). Where e = 0 it must be finite, and a given centroid may be zero too.
  PK_INLINE Vec<T> term(Vec<T> e, Vec<T> z, T power, int k, int64_t c) const {
    const Vec<T> value = power * z - load(log_q_ + k * width_ + c);
    if constexpr (Given) return e == 0 ? Vec<T>{} : value;
    return value;
  }

  template <int N>
  PK_INLINE void exponentiate(const Sample sample, const T (&powers)[N], bool exact,
                              T (&sums)[N]) const {
    Vec<T> totals[N] = {};
    for (int64_t c = 0; c < width_; c += W) {
      Vec<T> e[N];
      if (spacing_) {
        const Vec<T> step = load(sample.steps + c);
        const auto stepped = [=](Vec<T> last) {
          return last * step < kNegligible<T> ? Vec<T>{} : last * step;
        };
        if (exact) {
          Vec<T> start[] = {load(sample.shifted + c) * powers[0]};
          exp_nonpositive(start);
          e[0] = start[0] * load(real_ + c);
        } else {
          e[0] = stepped(load(sample.exps + at<1>(c, 0)));
        }
        PK_UNROLL for (int k = 1; k < N; ++k) e[k] = stepped(e[k - 1]);
      } else {
        PK_UNROLL for (int k = 0; k < N; ++k) e[k] = load(sample.shifted + c) * powers[k];
        exp_nonpositive(e);
        PK_UNROLL for (int k = 0; k < N; ++k) e[k] *= load(real_ + c);
      }
      PK_UNROLL for (int k = 0; k < N; ++k) {
        store(sample.exps + at<N>(c, k), e[k]), totals[k] += e[k];
      }
    }
    store_sums(sums, totals);
  }

  template <int N>
  void load_centroids(int64_t label, int64_t first) {
    const Matrix given(*in_.log_centroids, 2);
    for (int k = 0; k < N; ++k)
      given.copy(label * in_.powers.shape[0] + first + k, 0, classes_, log_q_ + k * width_);
  }

  template <int N>
  PK_INLINE void average_centroids(int64_t size) {
    const T share = T(1) / size;
    for (int64_t c = 0; c < width_; c += W) {
      Vec<T> q[N] = {};
      for (int64_t m = 0; m < size; ++m) {
        const Sample own = sample(m);
        PK_UNROLL for (int k = 0; k < N; ++k) {
          q[k] += own.inverse_sums[k] * load(own.exps + at<N>(c, k));
        }
      }
      PK_UNROLL for (int k = 0; k < N; ++k) {
        store(log_q_ + k * width_ + c, log_clamped(q[k] * share));
      }
    }
  }

  template <int N>
  PK_INLINE void add_gradient(const Sample sample, const T (&powers)[N], const T (&slopes)[N],
                              T fade) const {
    T factors[N], means[N];
    for (int k = 0; k < N; ++k)
      factors[k] = slopes[k] * sample.inverse_sums[k], means[k] = sample.means[k];
    for (int64_t c = 0; c < width_; c += W) {
      const Vec<T> z = load(sample.shifted + c);
      Vec<T> total = load(sample.grad + c) * fade;
      PK_UNROLL for (int k = 0; k < N; ++k) {
        const Vec<T> e = load(sample.exps + at<N>(c, k));
        total += (factors[k] * e) * (term(e, z, powers[k], k, c) - means[k]);
      }
      store(sample.grad + c, total);
    }
  }

  const CmiInputs& in_;
  const Matrix logits_;
  const int64_t classes_, width_, stride_;
  Scratch<T> scratch_, samples_;
  T* const log_q_;
  T* const real_;    // one for a class and zero for padding
  const T spacing_;  // zero if the powers are uneven
  const double omega_;
  T *const grad_, *memory_ = nullptr;
};

template <class T, bool Given>
double sum_classes(const CmiInputs& in, double omega, T* grad, int threads) {
  const auto classes = group_by_class(in);
  const int64_t values = in.logits.shape[0] * in.logits.shape[1];
  if (grad) std::fill_n(grad, values, T{});
  std::vector<double> parts(classes.size());
  parallel(classes.size(), 8.0 * values * in.powers.shape[0], threads, [&](Tasks tasks) {
    ClassWorker<T, Given> worker(in, omega, grad);
    for (int64_t y; tasks.next(y);) parts[y] = worker(classes[y]);
  });
  return sum(parts.data(), parts.size());
}

}  // namespace

double power_cmi(const CmiInputs& in, double omega, const std::optional<Tensor>& grad,
                 int threads) {
  double value = 0;
  with_compute_type({in.logits}, [&](auto zero) {
    using T = decltype(zero);
    const auto run = in.log_centroids ? sum_classes<T, true> : sum_classes<T, false>;
    value = run(in, omega, grad ? grad->as<T>() : nullptr, threads);
  });
  return value;
}

}  // namespace pk
