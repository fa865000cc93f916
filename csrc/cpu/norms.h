// When a float32 sum of squares can be trusted, and what to do when it cannot.
#pragma once

#include "matrix.h"

namespace pk {

// Rows shorter than this are handled a column at a time, many rows to a vector.
constexpr int64_t kNarrow = 16;

// False if the sum overflowed, or is small enough that squares may have underflowed.
template <class T>
bool in_range(double sq_norm) {
  return sq_norm > (std::is_same_v<T, float> ? 1e-24 : 1e-280) && std::isfinite(sq_norm);
}

// A norm from Gram matrices sums terms of both signs. Once they cancel to less than 1/64 of their
// size, float32 could understate it by more than a few parts in 10^6.
inline bool cancelled(double sq_norm, double size_of_terms) { return sq_norm * 64 < size_of_terms; }

// One Gram matrix's entries may have underflowed, and the other's magnify the loss. This counts as
// a term's size for each token, given the two matrices' diagonal entries.
template <class T>
double underflow_size(T first, T second) {
  return std::is_same_v<T, float> ? 0x1p-94 * (double(first) + second) : 0;
}

template <class T>
PK_INLINE double row_sq_norm(const Matrix& m, int64_t row) {
  T buffer[Pieces::kMost];
  double total = 0;
  for (int64_t col = 0; col < m.cols.size; col += Pieces::kMost) {
    const int64_t count = std::min(Pieces::kMost, m.cols.size - col);
    const T* values = m.read(row, col, count, buffer);
    total += dot(values, values, count);
  }
  return total;
}

// row_sq_norm in T, and again in double if T's range was too small.
template <class T>
PK_INLINE double checked_row_sq_norm(const Matrix& m, int64_t row) {
  const double total = row_sq_norm<T>(m, row);
  return in_range<T>(total) ? total : row_sq_norm<double>(m, row);
}

}  // namespace pk
