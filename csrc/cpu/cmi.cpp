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
  for (int64_t b = 0; b < in.logits.shape[0]; ++b) classes.at(in.labels.as<int64_t>()[b]).push_back(b);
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
        log_q_(scratch_.zeros((powers_ + 2 * kPowers + 3) * width_)),
        exps_(log_q_ + powers_ * width_),
        terms_(exps_ + kPowers * width_),
        shifted_(terms_ + kPowers * width_),
        real_(shifted_ + width_),
        grad_(real_ + width_) {
    std::fill_n(real_, classes_, T(1));
  }

  // divergences[i] = the class's mean KL to its centroid at power i.
  void mean_divergences(const std::vector<int64_t>& members, double* divergences) {
    std::fill_n(divergences, powers_, 0.0);
    each_divergence(members, [&](int64_t, int64_t i, int, T, T divergence, T) {
      divergences[i] += divergence / double(members.size());
    }, [](int64_t) {});
  }

  void gradients(const std::vector<int64_t>& members, const double* weights, double scale,
                 const Matrix& out) {
    const auto add = [&](int64_t b, int64_t i, int slot, T inverse_sum, T, T mean_term) {
      const T factor = scale * weights[b * powers_ + i] * power(i) * inverse_sum;
      const T *exps = exps_ + slot * width_, *terms = terms_ + slot * width_;
      for (int64_t c = 0; c < width_; c += W) {
        store(grad_ + c, load(grad_ + c) + factor * load(exps + c) * (load(terms + c) - mean_term));
      }
    };
    each_divergence(members, add, [&](int64_t b) {
      out.write(b, 0, classes_, grad_);
      std::fill_n(grad_, width_, T{});
    });
  }

 private:
  static constexpr int W = kLanes<T>;
  static constexpr int kPowers = 4;  // powers in flight: they share loads and horizontal sums
  using Four = Vec<T, kPowers>;

  T power(int64_t i) const { return in_.powers.as<double>()[std::min(i, powers_ - 1)]; }

  // shifted_ = the row less its maximum, which serves every power.
  void load_row(int64_t b) {
    logits_.copy(b, 0, classes_, shifted_);
    const T top = *std::max_element(shifted_, shifted_ + classes_);
    // A finite floor, since power 0 times a masked logit's -inf would be NaN.
    for (int64_t c = 0; c < classes_; ++c) {
      shifted_[c] = std::max(shifted_[c] - top, std::numeric_limits<T>::lowest());
    }
  }

  // exps_ = the unnormalised probabilities at four powers; returns their sums.
  PK_INLINE Four exponentiate(int64_t first) {
    Vec<T> totals[kPowers] = {};
    const T powers[] = {power(first), power(first + 1), power(first + 2), power(first + 3)};
    for (int64_t c = 0; c < width_; c += W) {
      const Vec<T> z = load(shifted_ + c), real = load(real_ + c);
      PK_UNROLL for (int k = 0; k < kPowers; ++k) {
        const Vec<T> e = exp_nonpositive(z * powers[k]) * real;
        store(exps_ + k * width_ + c, e);
        totals[k] += e;
      }
    }
    return sum4(totals[0], totals[1], totals[2], totals[3]);
  }

  void load_centroids(const std::vector<int64_t>& members) {
    if (in_.log_centroids) {
      const Matrix given(*in_.log_centroids, 2);
      const int64_t label = in_.labels.as<int64_t>()[members[0]];
      for (int64_t i = 0; i < powers_; ++i) given.copy(label * powers_ + i, 0, classes_, log_q_ + i * width_);
      return;
    }
    std::fill_n(log_q_, powers_ * width_, T{});
    for (int64_t b : members) {
      load_row(b);
      for (int64_t first = 0; first < powers_; first += kPowers) {
        const Four shares = 1 / (exponentiate(first) * T(members.size()));
        for (int k = 0; k < std::min<int64_t>(kPowers, powers_ - first); ++k) {
          T* q = log_q_ + (first + k) * width_;
          const T share = shares[k], *exps = exps_ + k * width_;
          for (int64_t c = 0; c < width_; c += W) store(q + c, load(q + c) + share * load(exps + c));
        }
      }
    }
    for (int64_t c = 0; c < powers_ * width_; c += W) store(log_q_ + c, log_clamped(load(log_q_ + c)));
  }

  // With terms = power * shifted - ln Q, a sample's KL is their mean under p less ln(sum of exps).
  template <class Use, class Done>
  void each_divergence(const std::vector<int64_t>& members, Use use, Done done) {
    load_centroids(members);
    for (int64_t b : members) {
      load_row(b);
      for (int64_t first = 0; first < powers_; first += kPowers) {
        const Four sums = exponentiate(first), inverse_sums = 1 / sums;
        Vec<T> weighted[kPowers] = {};
        PK_UNROLL for (int k = 0; k < kPowers; ++k) {
          const T a = power(first + k), *log_q = log_q_ + std::min(first + k, powers_ - 1) * width_;
          for (int64_t c = 0; c < width_; c += W) {
            const Vec<T> e = load(exps_ + k * width_ + c);
            const Vec<T> term = e == 0 ? Vec<T>{} : a * load(shifted_ + c) - load(log_q + c);
            store(terms_ + k * width_ + c, term);
            weighted[k] += e * term;
          }
        }
        const Four means = sum4(weighted[0], weighted[1], weighted[2], weighted[3]) * inverse_sums;
        for (int k = 0; k < std::min<int64_t>(kPowers, powers_ - first); ++k) {
          use(b, first + k, k, inverse_sums[k], means[k] - std::log(sums[k]), means[k]);
        }
      }
      done(b);
    }
  }

  const CmiInputs& in_;
  const Matrix logits_;
  const int64_t classes_, powers_, width_;
  Scratch<T> scratch_;
  T *const log_q_, *const exps_, *const terms_, *const shifted_;
  T* const real_;  // one for a class and zero for padding
  T* const grad_;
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
