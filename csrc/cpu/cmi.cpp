// The power-transformed conditional mutual information, one class at a time. Probabilities are
// recomputed where needed, so a thread holds one class's centroids and a few rows.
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

template <class T>
class ClassWorker {
 public:
  explicit ClassWorker(const CmiInputs& in)
      : in_(in),
        logits_(in.logits, 1),
        classes_(logits_.cols.size),
        powers_(in.powers.shape[0]),
        width_(round_up(classes_, W)),
        log_q_(scratch_.zeros((powers_ + 3) * width_)),
        real_(log_q_ + powers_ * width_),
        grad_(real_ + width_),
        steps_(grad_ + width_),
        spacing_(even_spacing()),
        means_(powers_) {
    std::fill_n(real_, classes_, T(1));
  }

  // divergences[i] = the class's mean KL to its centroid at power i.
  void mean_divergences(const std::vector<int64_t>& members, double* divergences) {
    std::fill_n(divergences, powers_, 0.0);
    const double share = 1.0 / members.size();
    each_sample(members, [&](int64_t, const Sample& sample) {
      for (int64_t i = 0; i < powers_; ++i)
        divergences[i] += share * (means_[i] - sample.log_sums[i]);
    });
  }

  void gradients(const std::vector<int64_t>& members, const double* weights, double scale,
                 const Matrix& out) {
    each_sample(members, [&](int64_t b, const Sample& sample) {
      std::fill_n(grad_, width_, T{});
      by_fours(powers_, [&](int64_t first, auto how_many) {
        constexpr int size = decltype(how_many)::value;
        T powers[size], factors[size], means[size];
        for (int k = 0; k < size; ++k) {
          const int64_t i = first + k;
          powers[k] = power(i), means[k] = means_[i];
          factors[k] = T(scale * weights[b * powers_ + i]) * powers[k] * sample.inverse_sums[i];
        }
        for (int64_t c = 0; c < width_; c += W) {
          Vec<T> total = load(grad_ + c);
          PK_UNROLL for (int k = 0; k < size; ++k) {
            const Vec<T> e = load(sample.exps + (first + k) * width_ + c);
            total += (factors[k] * e) * (term(sample, e, powers[k], first + k, c) - means[k]);
          }
          store(grad_ + c, total);
        }
      });
      out.write(b, 0, classes_, grad_);
    });
  }

 private:
  static constexpr int W = kLanes<T>;
  static constexpr int64_t kKeptValues = 1 << 16;  // a class's samples that fit in L2 are kept

  struct Sample {
    T* shifted;  // the logits less their maximum, which serves every power
    T* exps;     // [powers, width], not normalised
    T *inverse_sums, *log_sums;
  };

  T power(int64_t i) const { return in_.powers.as<double>()[i]; }

  // A sample's KL is the mean of these under p, less its log_sum. p = 0 counts as 0.
  PK_INLINE Vec<T> term(const Sample& sample, Vec<T> e, T a, int64_t i, int64_t c) const {
    const Vec<T> value = a * load(sample.shifted + c) - load(log_q_ + i * width_ + c);
    return e == 0 ? Vec<T>{} : value;
  }

  int64_t sample_size() const { return (powers_ + 1) * width_ + 2 * round_up(powers_, W); }

  Sample slot(T* memory, int64_t index) const {
    T *shifted = memory + index * sample_size(), *sums = shifted + (powers_ + 1) * width_;
    return {shifted, shifted + width_, sums, sums + round_up(powers_, W)};
  }

  void evaluate(int64_t b, const Sample& sample) const {
    T* z = sample.shifted;
    constexpr T kLowest = std::numeric_limits<T>::lowest();
    store(z + width_ - W, splat(kLowest));
    logits_.copy(b, 0, classes_, z);
    Vec<T> tops = splat(kLowest);
    for (int64_t c = 0; c < width_; c += W) tops = load(z + c) > tops ? load(z + c) : tops;
    T top = kLowest;
    for (int lane = 0; lane < W; ++lane) top = std::max<T>(top, tops[lane]);
    // A finite floor, since power 0 times a masked logit's -inf would be NaN.
    for (int64_t c = 0; c < width_; ++c) z[c] = std::max(z[c] - top, kLowest);

    store(sample.log_sums + round_up(powers_, W) - W, splat(T(1)));
    for (int64_t c = 0; spacing_ && c < width_; c += W) {
      Vec<T> step[] = {load(z + c) * spacing_};
      exp_nonpositive(step);
      store(steps_ + c, step[0]);
    }
    by_fours(powers_, [&](int64_t first, auto how_many) {
      constexpr int size = decltype(how_many)::value;
      // Exact exponentials now and then stop the products' roundings from piling up.
      spacing_&& first % 16 ? exponentiate<size, true>(sample, first)
                            : exponentiate<size, false>(sample, first);
    });
    for (int64_t i = 0; i < powers_; i += W) {
      store(sample.inverse_sums + i, 1 / load(sample.log_sums + i));
      store(sample.log_sums + i, log_clamped(load(sample.log_sums + i)));
    }
  }

  // Fills in N powers' exps, and leaves their sums in log_sums.
  template <int N, bool Stepped>
  PK_INLINE void exponentiate(const Sample& sample, int64_t first) const {
    Vec<T> totals[N] = {}, e[N];
    T powers[N], *exps = sample.exps + first * width_;
    for (int k = 0; k < N; ++k) powers[k] = power(first + k);
    for (int64_t c = 0; c < width_; c += W) {
      if constexpr (Stepped) {
        Vec<T> value = load(exps - width_ + c);
        PK_UNROLL for (int k = 0; k < N; ++k) {
          value *= load(steps_ + c);
          e[k] = value = value < kNegligible<T> ? Vec<T>{} : value;
        }
      } else {
        PK_UNROLL for (int k = 0; k < N; ++k) e[k] = load(sample.shifted + c) * powers[k];
        exp_nonpositive(e);
        PK_UNROLL for (int k = 0; k < N; ++k) e[k] *= load(real_ + c);
      }
      PK_UNROLL for (int k = 0; k < N; ++k) store(exps + k * width_ + c, e[k]), totals[k] += e[k];
    }
    store_sums(sample.log_sums + first, totals);
  }

  // The usual powers rise evenly, and each one's exps are then the last one's times a fixed row.
  T even_spacing() const {
    const double* a = in_.powers.as<double>();
    const double spacing = powers_ > 4 ? (a[powers_ - 1] - a[0]) / (powers_ - 1) : 0;
    for (int64_t i = 0; i < powers_; ++i) {
      if (std::abs(a[0] + i * spacing - a[i]) > 4 * std::numeric_limits<T>::epsilon() * a[i])
        return 0;
    }
    return std::max(spacing, 0.0);
  }

  void load_centroids(int64_t label) {
    const Matrix given(*in_.log_centroids, 2);
    for (int64_t i = 0; i < powers_; ++i) {
      given.copy(label * powers_ + i, 0, classes_, log_q_ + i * width_);
    }
  }

  void average_centroids(const std::vector<int64_t>& members, T* memory, int64_t kept) {
    std::fill_n(log_q_, powers_ * width_, T{});
    const T share = T(1) / members.size();
    for (size_t m = 0; m < members.size(); ++m) {
      const Sample sample = slot(memory, std::min<int64_t>(m, kept));
      evaluate(members[m], sample);
      for (int64_t i = 0; i < powers_; ++i) {
        const T factor = share * sample.inverse_sums[i];
        for (int64_t c = i * width_; c < (i + 1) * width_; c += W) {
          store(log_q_ + c, load(log_q_ + c) + factor * load(sample.exps + c));
        }
      }
    }
    for (int64_t c = 0; c < powers_ * width_; c += W)
      store(log_q_ + c, log_clamped(load(log_q_ + c)));
  }

  // Calls use(b, sample) with means_ holding the sample's mean term at each power.
  template <class Use>
  void each_sample(const std::vector<int64_t>& members, Use use) {
    const int64_t size = members.size();
    const int64_t kept = in_.log_centroids ? 0 : std::min(size, kKeptValues / sample_size());
    T* memory = samples_.reserve((kept + 1) * sample_size());
    if (in_.log_centroids) {
      load_centroids(in_.labels.as<int64_t>()[members[0]]);
    } else {
      average_centroids(members, memory, kept);
    }
    for (int64_t m = 0; m < size; ++m) {
      const Sample sample = slot(memory, std::min(m, kept));
      if (m >= kept) evaluate(members[m], sample);
      by_fours(powers_, [&](int64_t first, auto how_many) {
        constexpr int size = decltype(how_many)::value;
        Vec<T> weighted[size] = {};
        T powers[size];
        for (int k = 0; k < size; ++k) powers[k] = power(first + k);
        for (int64_t c = 0; c < width_; c += W) {
          PK_UNROLL for (int k = 0; k < size; ++k) {
            const Vec<T> e = load(sample.exps + (first + k) * width_ + c);
            weighted[k] += e * term(sample, e, powers[k], first + k, c);
          }
        }
        store_sums(means_.data() + first, weighted);
      });
      for (int64_t i = 0; i < powers_; ++i) means_[i] *= sample.inverse_sums[i];
      use(members[m], sample);
    }
  }

  const CmiInputs& in_;
  const Matrix logits_;
  const int64_t classes_, powers_, width_;
  Scratch<T> scratch_, samples_;
  T* const log_q_;
  T* const real_;  // one for a class and zero for padding
  T *const grad_, *const steps_;
  const T spacing_;  // zero if the powers are uneven
  std::vector<T> means_;
};

// Returns ln(mean of exp(omega * values)) / omega, and replaces the values by its gradient.
double smooth_max(double* values, int64_t count, double omega) {
  const double top = *std::max_element(values, values + count);
  double excess = 0;  // summed as exp - 1, which stays accurate for a tiny omega
  for (int64_t i = 0; i < count; ++i) {
    excess += values[i] = values[i] == top ? 0 : std::expm1(omega * (values[i] - top));
  }
  for (int64_t i = 0; i < count; ++i) values[i] = (values[i] + 1) / (excess + count);
  return top + std::log1p(excess / count) / omega;
}

template <class Body>
void for_each_class(const CmiInputs& in, int64_t classes, int threads, Body body) {
  const double work = 8.0 * in.logits.shape[0] * in.logits.shape[1] * in.powers.shape[0];
  with_compute_type({in.logits}, [&](auto zero) {
    parallel(classes, work, threads, [&](Tasks tasks) {
      ClassWorker<decltype(zero)> worker(in);
      for (int64_t y; tasks.next(y);) body(worker, y);
    });
  });
}

}  // namespace

double cmi_forward(const CmiInputs& in, double omega, const Tensor& weights, int threads) {
  const auto classes = group_by_class(in);
  const int64_t batch = weights.shape[0], powers = weights.shape[1];
  std::fill_n(weights.as<double>(), batch * powers, 0.0);
  std::vector<double> parts(classes.size());
  for_each_class(in, classes.size(), threads, [&](auto& worker, int64_t y) {
    std::vector<double> values(powers);
    worker.mean_divergences(classes[y], values.data());
    parts[y] = smooth_max(values.data(), powers, omega) * classes[y].size() / batch;
    for (int64_t b : classes[y]) {
      for (int64_t i = 0; i < powers; ++i) weights.as<double>()[b * powers + i] = values[i] / batch;
    }
  });
  return sum(parts.data(), parts.size());
}

void cmi_backward(const CmiInputs& in, const Tensor& weights, double scale, const Tensor& grad,
                  int threads) {
  const auto classes = group_by_class(in);
  const Matrix out(grad, 1);
  for_each_class(in, classes.size(), threads, [&](auto& worker, int64_t y) {
    worker.gradients(classes[y], weights.as<double>(), scale, out);
  });
}

}  // namespace pk
