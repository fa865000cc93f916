// Vectors of the build's native width, on GCC and Clang vector extensions (SSE, AVX, NEON).
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "../common/gaussian.h"
#include "../common/halves.h"

#ifndef PK_VECTOR_BYTES
#if defined(__AVX512F__)
#define PK_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define PK_VECTOR_BYTES 32
#else
#define PK_VECTOR_BYTES 16
#endif
#endif

#define PK_UNROLL _Pragma("GCC unroll 16")

namespace pk {

template <class T>
constexpr int kLanes = PK_VECTOR_BYTES / sizeof(T);

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
  typedef T unaligned __attribute__((vector_size(N * sizeof(T)), aligned(sizeof(T))));
};
template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

template <class V>
using Element = std::decay_t<decltype(std::declval<V>()[0])>;
template <class V>
constexpr int kWidth = sizeof(V) / sizeof(Element<V>);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T, int N = kLanes<T>>
PK_INLINE Vec<T, N> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T, N>::unaligned*>(from);
}

// Not memcpy, which may alias anything and makes the compiler reload every pointer.
template <class T, class V>
PK_INLINE void store(T* to, V v) {
  *reinterpret_cast<typename VectorOf<T, kWidth<V>>::unaligned*>(to) = v;
}

// For count >= one vector; the last store overlaps the one before it.
template <class T>
PK_INLINE void copy_run(const T* from, int64_t count, T* to) {
  for (int64_t i = 0; i < count - kLanes<T>; i += kLanes<T>) store(to + i, load(from + i));
  store(to + count - kLanes<T>, load(from + count - kLanes<T>));
}

template <class T>
PK_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class V, class Pick, size_t... I>
PK_INLINE V shuffle_lanes(V a, V b, Pick, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::lane(I)...});
#endif
}

// Lane i of the result is lane Pick::lane(i) of a followed by b.
template <class Pick, class V>
PK_INLINE V shuffle(V a, V b) {
  return shuffle_lanes(a, b, Pick{}, std::make_index_sequence<kWidth<V>>{});
}

// Alternates runs of `Run` lanes from a and b: their even runs, or their odd ones.
template <int Width, int Run, bool Odd>
struct Alternate {
  static constexpr int lane(int i) { return (i & Run ? Width + i - Run : i) + (Odd ? Run : 0); }
};

template <int Run, class V>
PK_INLINE void exchange(V& a, V& b) {
  const V even = shuffle<Alternate<kWidth<V>, Run, false>>(a, b);
  b = shuffle<Alternate<kWidth<V>, Run, true>>(a, b);
  a = even;
}

template <int Run = 1, class V, int N>
PK_INLINE void transpose(V (&rows)[N]) {
  PK_UNROLL for (int i = 0; i < N; ++i) {
    if (!(i & Run)) exchange<Run>(rows[i], rows[i + Run]);
  }
  if constexpr (2 * Run < N) transpose<2 * Run>(rows);
}

// Adds halves together until N lanes remain.
template <int N, class V>
PK_INLINE auto fold(V v) {
  if constexpr (kWidth<V> <= N) {
    return v;
  } else {
    Vec<Element<V>, kWidth<V> / 2> half[2];
    std::memcpy(half, &v, sizeof(v));
    return fold<N>(half[0] + half[1]);
  }
}

template <class V>
PK_INLINE Element<V> sum(V v) {
  const auto pair = fold<2>(v);
  return pair[0] + pair[1];
}

// {sum(a), sum(b), sum(c), sum(d)}, in about the time of two of them.
template <class V>
PK_INLINE Vec<Element<V>, 4> sum4(V a, V b, V c, V d) {
  if constexpr (kWidth<V> < 4) {
    return Vec<Element<V>, 4>{sum(a), sum(b), sum(c), sum(d)};
  } else {
    exchange<1>(a, b), exchange<1>(c, d);
    a += b, c += d;
    exchange<2>(a, c);
    return fold<4>(a + c);
  }
}

template <class T, class V, int N>
PK_INLINE void store_sums(T* to, const V (&vectors)[N]) {
  if constexpr (N % 4 == 0) {
    PK_UNROLL for (int i = 0; i < N; i += 4) {
      store(to + i, sum4(vectors[i], vectors[i + 1], vectors[i + 2], vectors[i + 3]));
    }
  } else {
    for (int i = 0; i < N; ++i) to[i] = sum(vectors[i]);
  }
}

// The sum of term(read) over n positions, where read(p) gives the values of array p there: a
// vector, or a scalar in the tail. No value takes more than 24 roundings before the sum goes on
// in double, which the clipping margin relies on.
template <class T, class Term>
PK_INLINE double reduce(int64_t n, Term term) {
  constexpr int W = kLanes<T>;
  double total = 0;
  int64_t i = 0;
  const auto at = [](int64_t j) { return [j](const T* p) { return load(p + j); }; };
  while (i + W <= n) {
    Vec<T> part[4] = {};
    const int64_t end = std::min(n, i + 64 * W);
    for (; i + 4 * W <= end; i += 4 * W) {
      PK_UNROLL for (int k = 0; k < 4; ++k) part[k] += term(at(i + k * W));
    }
    for (; i + W <= end; i += W) part[0] += term(at(i));
    total += sum((part[0] + part[1]) + (part[2] + part[3]));
  }
  T tail = 0;
  PK_UNROLL for (int k = 0; k < W - 1; ++k) {
    if (i + k >= n) break;
    tail += term([j = i + k](const T* p) { return p[j]; });
  }
  return total + tail;
}

// totals[r] += reduce of term(read, r) for several rows at once, which keeps several streams from
// memory in flight: four read 60% faster than one.
template <class T, int Rows, class Term>
PK_INLINE void reduce_rows(int64_t n, double* totals, Term term) {
  constexpr int W = kLanes<T>;
  int64_t i = 0;
  while (i + W <= n) {
    Vec<T> part[Rows] = {};
    for (const int64_t end = std::min(n, i + 16 * W); i + W <= end; i += W) {
      PK_UNROLL for (int r = 0; r < Rows; ++r) part[r] +=
          term([i](const T* p) { return load(p + i); }, r);
    }
    T sums[Rows];
    store_sums(sums, part);
    PK_UNROLL for (int r = 0; r < Rows; ++r) totals[r] += sums[r];
  }
  T tails[Rows] = {};
  PK_UNROLL for (int k = 0; k < W - 1; ++k) {
    if (i + k >= n) break;
    PK_UNROLL for (int r = 0; r < Rows; ++r) tails[r] +=
        term([j = i + k](const T* p) { return p[j]; }, r);
  }
  PK_UNROLL for (int r = 0; r < Rows; ++r) totals[r] += tails[r];
}

// Calls body(first, n) over [0, count) with n a compile-time 4, then 1 for what is left.
template <class Body>
PK_INLINE void by_fours(int64_t count, Body body) {
  int64_t first = 0;
  for (; first + 4 <= count; first += 4) body(first, std::integral_constant<int, 4>{});
  for (; first < count; ++first) body(first, std::integral_constant<int, 1>{});
}

template <class T>
PK_INLINE double dot(const T* a, const T* b, int64_t n) {
  return reduce<T>(n, [=](auto read) { return read(a) * read(b); });
}

template <class T>
PK_INLINE double sum(const T* a, int64_t n) {
  return reduce<T>(n, [=](auto read) { return read(a); });
}

// The traits that csrc/common asks for.
struct SimdLanes {
  using Word = Vec<uint32_t>;
  using Float = Vec<float>;

  template <int Bytes>
  struct RotateBytes {
    static constexpr uint8_t lane(int i) { return (i & ~3) | ((i - Bytes) & 3); }
  };

  template <int Bits>
  static PK_INLINE Word rotate_left(Word x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // AVX2 has no rotate, but a whole-byte one is a single shuffle.
    if constexpr (Bits % 8 == 0) {
      const auto bytes = bit_cast<Vec<uint8_t>>(x);
      return bit_cast<Word>(shuffle<RotateBytes<Bits / 8>>(bytes, bytes));
    }
#endif
    return (x << Bits) | (x >> (32 - Bits));
  }
  static PK_INLINE Float to_float(Word x) {
    return __builtin_convertvector(bit_cast<Vec<int32_t>>(x), Float);
  }
  static PK_INLINE Float as_float(Word x) { return bit_cast<Float>(x); }
  static PK_INLINE Word as_word(Float x) { return bit_cast<Word>(x); }
  static PK_INLINE Float sqrt(Float x) {
    Float root;
    for (int i = 0; i < kLanes<float>; ++i) root[i] = __builtin_sqrtf(x[i]);
    return root;
  }
};

}  // namespace pk
