// Reads and writes a tensor of any float type and strides as a matrix, a piece at a time, so that
// no kernel copies its input.
#pragma once

#include <initializer_list>

#include "simd.h"
#include "tensor.h"

namespace pk {

inline bool any_double(const Tensors& tensors) {
  const auto wide = [](const Tensor& t) { return t.dtype == DType::kFloat64; };
  return std::any_of(tensors.begin(), tensors.end(), wide);
}

// Calls body(T{}) with the type to compute in: double if any tensor is, otherwise float.
template <class Body>
void with_compute_type(const Tensors& tensors, Body body) {
  any_double(tensors) ? body(double{}) : body(float{});
}

// A run of dimensions, flattened in row-major order.
class Axes {
 public:
  Axes(const Tensor& tensor, size_t begin, size_t end) {
    for (size_t d = end; d-- > begin;) {
      const int64_t length = tensor.shape[d], step = tensor.strides[d];
      size *= length;
      if (length == 1) continue;
      Axis& last = slower_.empty() ? fastest : slower_.back();
      if (last.length == 1) {
        last = {length, step};
      } else if (step == last.length * last.step) {
        last.length *= length;
      } else {
        slower_.push_back({length, step});
      }
    }
  }

  int64_t offset(int64_t index) const {
    if (slower_.empty()) return index * fastest.step;
    int64_t result = index % fastest.length * fastest.step;
    index /= fastest.length;
    for (const Axis& axis : slower_)
      result += index % axis.length * axis.step, index /= axis.length;
    return result;
  }

  // How many indices from this one on are evenly spaced.
  int64_t run(int64_t index) const {
    return fastest.length - (slower_.empty() ? index : index % fastest.length);
  }
  bool adjacent(int64_t index, int64_t count) const {
    return count <= 1 || (fastest.step == 1 && count <= run(index));
  }

  struct Axis {
    int64_t length, step;
  } fastest{1, 1};
  int64_t size = 1;

 private:
  std::vector<Axis> slower_;
};

class Matrix {
 public:
  // The first `row_dims` dimensions index rows, and the rest columns.
  Matrix(const Tensor& tensor, size_t row_dims)
      : rows(tensor, 0, row_dims),
        cols(tensor, row_dims, tensor.shape.size()),
        dtype(tensor.dtype),
        data_(tensor.data) {}

  Matrix transposed() const {
    Matrix result = *this;
    std::swap(result.rows, result.cols);
    return result;
  }

  template <class T>
  bool holds() const {
    return dtype == (std::is_same_v<T, double> ? DType::kFloat64 : DType::kFloat32);
  }

  template <class T>
  T* at(int64_t row, int64_t col) const {
    return static_cast<T*>(data_) + rows.offset(row) + cols.offset(col);
  }

  // The tensor's own memory if it holds these values as adjacent Ts, otherwise null.
  template <class T>
  T* direct(int64_t row, int64_t col, int64_t count) const {
    return holds<T>() && cols.adjacent(col, count) ? at<T>(row, col) : nullptr;
  }

  template <class T>
  PK_INLINE const T* read(int64_t row, int64_t col, int64_t count, T* buffer) const {
    if (const T* values = direct<T>(row, col, count)) return values;
    copy(row, col, count, buffer);
    return buffer;
  }

  template <class T>
  __attribute__((noinline)) void copy(int64_t row, int64_t col, int64_t count, T* to) const {
    visit(row, col, count, [to](const auto& stored, int64_t i) { to[i] = T(stored); });
  }

  template <class T>
  void write(int64_t row, int64_t col, int64_t count, const T* from) const {
    if (from == direct<T>(row, col, count)) return;
    visit(row, col, count,
          [from](auto& stored, int64_t i) { stored = std::decay_t<decltype(stored)>(from[i]); });
  }

  Axes rows, cols;
  DType dtype;

 private:
  template <class Body>
  void visit(int64_t row, int64_t col, int64_t count, Body body) const {
    switch (dtype) {
      case DType::kFloat64:
        return visit_as<double>(row, col, count, body);
      case DType::kFloat16:
        return visit_as<Float16>(row, col, count, body);
      case DType::kBFloat16:
        return visit_as<BFloat16>(row, col, count, body);
      default:
        return visit_as<float>(row, col, count, body);
    }
  }

  template <class Stored, class Body>
  void visit_as(int64_t row, int64_t col, int64_t count, Body body) const {
    const int64_t step = cols.fastest.step;
    for (int64_t done = 0; done < count;) {
      const int64_t run = std::min(count - done, cols.run(col + done));
      Stored* values = at<Stored>(row, col + done);
      if (step == 1) {
        for (int64_t i = 0; i < run; ++i) body(values[i], done + i);
      } else {
        for (int64_t i = 0; i < run; ++i) body(values[i * step], done + i);
      }
      done += run;
    }
  }

  void* data_;
};

using Matrices = std::vector<Matrix>;

inline Matrices as_matrices(const Tensors& tensors, size_t row_dims) {
  Matrices result;
  result.reserve(tensors.size());
  for (const Tensor& tensor : tensors) result.emplace_back(tensor, row_dims);
  return result;
}

// The columns of several matrices side by side, cut into pieces that stay in the cache. The cuts
// depend on the shapes alone, so that no result depends on the thread count.
class Pieces {
 public:
  static constexpr int64_t kMost = 4096;
  // For kernels that wait on main memory: longer streams read 12% faster.
  static constexpr int64_t kLong = 16384;
  struct Piece {
    size_t matrix;
    int64_t col, count, position;  // position: the column's index across all the matrices
  };

  explicit Pieces(const Matrices& matrices, int64_t most = kMost) : most_(most) {
    for (const Matrix& m : matrices) {
      first_piece_.push_back(size);
      first_position_.push_back(width);
      size += ceil_div(m.cols.size, most);
      width += m.cols.size;
    }
    first_position_.push_back(width);
  }

  Piece operator[](int64_t index) const {
    const auto after = std::upper_bound(first_piece_.begin(), first_piece_.end(), index);
    const size_t m = after - first_piece_.begin() - 1;
    const int64_t col = (index - first_piece_[m]) * most_, position = first_position_[m] + col;
    return {m, col, std::min(most_, first_position_[m + 1] - position), position};
  }

  int64_t size = 0, width = 0;

 private:
  int64_t most_;
  std::vector<int64_t> first_piece_, first_position_;
};

}  // namespace pk
