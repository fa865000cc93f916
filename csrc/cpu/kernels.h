// Every CPU kernel. Python has checked the shapes. Inputs take any float type and strides unless
// a type is given; outputs are contiguous. "Real" is float64 if an input is, otherwise float32.
#pragma once

#include <optional>

#include "../common/chacha20.h"
#include "tensor.h"

namespace pk {

// out: int64 [8 * blocks], the key stream from `first_block` on.
void keystream(const Key& key, uint64_t first_block, const Tensor& out, int threads);

// out = 0 with probability p, otherwise 1 / (1 - p). Its values take the noise's places in the
// stream.
void dropout_mask(const Key& key, double p, const Tensor& out, int threads);

// tensor = (tensor + std * noise, rounded to std's grid) * scale, with the tensors laid end to end
// in the stream from position `start`. The noise is the key's, plus the weighted ones of `earlier`.
void add_noise(const Tensors& tensors, double std, double scale, const Key& key, int64_t start,
               const std::vector<Band>& earlier, int threads);

// grads: [B, ...] each; sums: the same without B. `gain` is clipping/reference.py's.
void clip_and_noise(const Tensors& grads, double max_norm, double gain, double std, const Key& key,
                    const Tensors& sums, int threads);

// The sums with given factors, contiguous float64 [B]. An example whose factor is zero is not read.
void weighted_sums(const Tensors& grads, const Tensor& factors, const Tensors& sums, int threads);

// grads: [B, ...] each; out: float64 [B].
void sq_norms(const Tensors& grads, const Tensor& out, int threads);

// lefts: [B, T, p] each; rights: [B, T, d] each; out: float64 [B], the squared norms of all the
// examples' left^T right.
void outer_sq_norms(const Tensors& lefts, const Tensors& rights, const Tensor& out, int threads);

// sums: Real [p, d] each, of left^T right times factors, contiguous float64 [B]. An example
// whose factor is zero is not read.
void outer_sums(const Tensors& lefts, const Tensors& rights, const Tensors& sums,
                const Tensor& factors, int threads);

// grads: [B, T, p] each; sums: Real [B, p] each.
void token_sums(const Tensors& grads, const Tensors& sums, int threads);

// One entry per spatial dimension.
struct ConvGeometry {
  std::vector<int64_t> kernel, stride, padding, dilation;
  int64_t groups;
};

// inputs: [B, C, ...]; grad_outputs: [B, P, ...]; out: Real [B, P, C / groups, *kernel].
void conv_grads(const Tensor& inputs, const Tensor& grad_outputs, const ConvGeometry& geometry,
                const Tensor& out, int threads);

// The squared norms of conv_grads, without forming them; out: float64 [B].
void conv_sq_norm(const Tensor& inputs, const Tensor& grad_outputs, const ConvGeometry& geometry,
                  const Tensor& out, int threads);

// ids: contiguous int64 [B, T], negative to skip; grad_outputs: [B, T, d]; out: float64 [B].
void embedding_sq_norm(const Tensor& ids, const Tensor& grad_outputs, const Tensor& out,
                       int threads);

// inputs, grad_outputs: [B, T, d]; out: Real [2, B, d], the weight's gradients and the bias's.
void layer_norm_grads(const Tensor& inputs, const Tensor& grad_outputs, double eps, bool centre,
                      const Tensor& out, int threads);

// inputs, grad_outputs: [B, C, S]; out: Real [2, B, C].
void group_norm_grads(const Tensor& inputs, const Tensor& grad_outputs, int64_t groups, double eps,
                      const Tensor& out, int threads);

// x: [n, P]; y: [m, P]; out: float64 [n, m].
void pairwise_sqdist(const Tensor& x, const Tensor& y, const Tensor& out, int threads);

// noisy, seed: [...] each; others: [m, ...] each; out: float64 [m].
void log_ratios(const Tensors& noisy, const Tensors& seed, const Tensors& others, double sigma,
                const Tensor& out, int threads);

enum class Counting { kSimple, kBins, kClique };

// ratios: contiguous float64 [m], reordered here. Returns the count, seed included.
int64_t count_similar(const Tensor& ratios, double gamma, int counting, double offset, int threads);

// layers: [n, ...] each; grams: Real [L, n, n]; scales: float64 [L], the power of two that each
// layer was multiplied by. A bandwidth selects the RBF kernel.
void centred_grams(const Tensors& layers, std::optional<double> bandwidth, bool unbiased,
                   const Tensor& grams, const Tensor& scales, int threads);

// grams: Real [L, n, n], symmetric; out: float64 [L, L], their Frobenius inner products.
void gram_products(const Tensor& grams, const Tensor& out, int threads);

// logits: [B, C]; labels: contiguous int64 [B]; powers: contiguous float64 [N];
// log_centroids: [C, N, C].
struct CmiInputs {
  Tensor logits, labels, powers;
  std::optional<Tensor> log_centroids;
};

// Returns R. grad: Real [B, C], its gradient. The powers are zero or within 2^-20 to 2^20.
double power_cmi(const CmiInputs& in, double omega, const std::optional<Tensor>& grad, int threads);

// a, b: [B, ...]. The sum of their columns' covariances over the batch.
double covariance(const Tensor& a, const Tensor& b, int threads);

// x, out: [B, ...]; out = (x - its mean over the batch) * scale.
void centred(const Tensor& x, double scale, const Tensor& out, int threads);

// logits: [B, C]; labels: contiguous int64 [B]. `covariance` of the logits and one-hot labels.
double label_covariance(const Tensor& logits, const Tensor& labels, int threads);

// What the benchmarks measure the machine by: reads contiguous float32 [rows, n] once, and runs
// multiply-adds on registers. Each returns the bytes or operations that it got through.
double read_ceiling(const Tensor& values, int threads);
double fma_ceiling(int64_t rounds, int threads);

}  // namespace pk
