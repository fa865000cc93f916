// The key stream and Gaussian noise.
#include "noise.h"

#include "kernels.h"
#include "parallel.h"

namespace pk {
namespace {

using Word = SimdLanes::Word;
constexpr int W = kLanes<float>;

// `first` is a multiple of W, so the lanes share the counter's high word.
PK_INLINE void blocks(const Key& key, uint64_t first, Word (&words)[16]) {
  Word counter;
  for (int lane = 0; lane < W; ++lane) counter[lane] = uint32_t(first) + lane;
  chacha20<SimdLanes>(key, counter, uint32_t(first >> 32), words);
}

void gaussian_group(const Key& key, uint64_t first_block, float* out) {
  for (int lane = 0; lane < kGroupBlocks; lane += W) {
    Word words[16];
    blocks(key, first_block + lane, words);
    // Short loops, since the processor can overlap only what fits its scheduling window.
    Vec<float> exponents[8];
    for (int w = 0; w < 16; w += 2)
      exponents[w / 2] = gaussian_exponent<SimdLanes>(words[w], words[w + 1]);
    for (int w = 0; w < 16; w += 2) {
      Vec<float> first, second;
      gaussian_pair<SimdLanes>(exponents[w / 2], words[w + 1], first, second);
      store(out + w * kGroupBlocks + lane, first);
      store(out + (w + 1) * kGroupBlocks + lane, second);
    }
  }
}

}  // namespace

template <class T>
void add_noise_at(T* values, int64_t count, int64_t position, DType stored, double std,
                  double scale, const Key& key) {
  if (std == 0) {
    for (int64_t i = 0; i < count; ++i) values[i] *= T(scale);
    return;
  }
  const int layers = stored == DType::kFloat64 ? kFloat64Layers : 1;
  alignas(64) float noise[kGroupValues];
  for (int64_t done = 0; done < count;) {
    const uint64_t group = (position + done) / kGroupValues;
    const int64_t skip = (position + done) % kGroupValues;
    const int64_t n = std::min(kGroupValues - skip, count - done);
    T* to = values + done;
    for (int64_t i = 0; i < n; i += 64 / sizeof(T)) __builtin_prefetch(to + i, 1);
    T size = std;
    for (int layer = 0; layer < layers; ++layer, size *= T(kLayerScale)) {
      gaussian_group(key, group * kGroupBlocks | uint64_t(layer) << kLayerShift, noise);
      const T factor = layer + 1 == layers ? scale : 1;
      for (int64_t i = 0; i < n; ++i) to[i] = (to[i] + size * noise[skip + i]) * factor;
    }
    done += n;
  }
}

template void add_noise_at(float*, int64_t, int64_t, DType, double, double, const Key&);
template void add_noise_at(double*, int64_t, int64_t, DType, double, double, const Key&);

void add_noise(const Tensors& tensors, double std, double scale, const Key& key, int64_t start,
               int threads) {
  const Matrices flat = as_matrices(tensors, 0);
  const Pieces pieces(flat);
  parallel_for(pieces.size, 8.0 * pieces.width, threads, [&](int64_t index) {
    const auto piece = pieces[index];
    const Matrix& m = flat[piece.matrix];
    const auto add = [&](auto zero) {
      using T = decltype(zero);
      T buffer[Pieces::kMost];
      T* values = const_cast<T*>(m.read(0, piece.col, piece.count, buffer));
      add_noise_at(values, piece.count, start + piece.position, m.dtype, std, scale, key);
      m.write(0, piece.col, piece.count, values);
    };
    m.holds<double>() ? add(double{}) : add(float{});
  });
}

void keystream(const Key& key, uint64_t first_block, const Tensor& out, int threads) {
  const int64_t count = out.shape[0] / 8, skip = first_block % W;
  parallel_for(ceil_div(skip + count, W), 64.0 * count, threads, [&](int64_t task) {
    Word words[16];
    blocks(key, first_block - skip + task * W, words);
    for (int lane = 0; lane < W; ++lane) {
      const int64_t block = task * W + lane - skip;
      if (block < 0 || block >= count) continue;
      for (int w = 0; w < 16; ++w) out.as<uint32_t>()[16 * block + w] = words[w][lane];
    }
  });
}

}  // namespace pk
