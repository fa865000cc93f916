// The one matrix-product kernel: every row of one block against every row of another.
//
// It vectorises along the rows' length, so row-major data needs no packing, a row can be any
// pointer (a convolution's shifted image), and a Gram matrix's triangle is cut in small tiles.
#pragma once

#include "matrix.h"
#include "parallel.h"

namespace pk {

// The row length to use: a tile's rows stay in L1, and its final sums cost little.
template <class T>
constexpr int64_t kDepth = 2048 / sizeof(T);

// Cuts `total` into equal lengths of about kDepth, so that no short remainder is left.
template <class T>
int64_t even_depth(int64_t total) {
  const int64_t parts = std::max<int64_t>(1, (total + kDepth<T> / 2) / kDepth<T>);
  return round_up(ceil_div(total, parts), 16);
}

// Rows of equal length, a whole number of vectors.
template <class T>
class Block {
 public:
  // Gives the block its own memory, with the padding zeroed; fill it through writable().
  void allocate(int64_t count, int64_t cols) {
    length = round_up(cols, kLanes<T>);
    stride_ = length % 128 ? length : length + 16;  // spreads the rows over the cache's sets
    data_ = scratch_.reserve(count * stride_);
    rows.resize(count);
    for (int64_t r = 0; r < count; ++r) {
      rows[r] = writable(r);
      if (cols < length) store(writable(r) + length - kLanes<T>, Vec<T>{});
    }
  }

  T* writable(int64_t row) { return data_ + row * stride_; }

  // Points into the matrix where its layout allows, and copies otherwise.
  void load(const Matrix& m, int64_t row, int64_t count, int64_t col, int64_t cols) {
    if (count && cols && cols % kLanes<T> == 0 && m.direct<T>(row, col, cols)) {
      length = cols;
      rows.resize(count);
      for (int64_t r = 0; r < count; ++r) rows[r] = m.at<T>(row + r, col);
      return;
    }
    allocate(count, cols);
    constexpr int W = kLanes<T>;
    const bool columnar = m.holds<T>() && cols >= W && m.rows.adjacent(row, count);
    if (!columnar || count < W) return copy(m, row, col, cols);
    // Square tiles; the last in each direction overlaps its neighbour.
    for (int64_t next_col = 0; next_col < cols; next_col += W) {
      const int64_t c = std::min(next_col, cols - W);
      const T* columns[W];
      for (int i = 0; i < W; ++i) columns[i] = m.at<T>(row, col + c + i);
      for (int64_t next_row = 0; next_row < count; next_row += W) {
        const int64_t r = std::min(next_row, count - W);
        Vec<T> tile[W];
        PK_UNROLL for (int i = 0; i < W; ++i) tile[i] = pk::load(columns[i] + r);
        transpose(tile);
        PK_UNROLL for (int i = 0; i < W; ++i) store(writable(r + i) + c, tile[i]);
      }
    }
  }

  int64_t size() const { return rows.size(); }

  std::vector<const T*> rows;
  int64_t length = 0;

 private:
  void copy(const Matrix& m, int64_t row, int64_t col, int64_t cols) {
    const bool plain = m.holds<T>() && cols <= m.cols.run(col);
    const int64_t step = m.cols.fastest.step;
    for (int64_t r = 0; r < size(); ++r) {
      if (!plain) {
        m.copy(row + r, col, cols, writable(r));
      } else if (step == 1 && cols >= kLanes<T>) {
        copy_run(m.at<T>(row + r, col), cols, writable(r));
      } else {
        const T* from = m.at<T>(row + r, col);
        PK_UNROLL for (int64_t c = 0; c < cols; ++c) writable(r)[c] = from[c * step];
      }
    }
  }

  Scratch<T> scratch_;
  T* data_ = nullptr;
  int64_t stride_ = 0;
};

// A tile's accumulators and operands fill the registers: sixteen, or AVX-512's thirty-two. There,
// four columns would need the left rows from L2 faster than it can deliver them.
constexpr int kTileCols = PK_VECTOR_BYTES == 64 ? 8 : 4;

struct Multiply {
  static constexpr int kRows = 3;
  template <class V>
  static PK_INLINE V apply(V a, V b) {
    return a * b;
  }
};

struct SquaredDifference {
  static constexpr int kRows = 2;
  template <class V>
  static PK_INLINE V apply(V a, V b) {
    return (a - b) * (a - b);
  }
};

template <class Op, int Rows, int Cols, class T, class Out>
PK_INLINE void add_tile(const T* const* a, const T* const (&b)[Cols], int64_t length, Out* out,
                        int64_t stride, int64_t cols) {
  Vec<T> total[Rows][Cols] = {};
  PK_UNROLL for (int i = 0; i < Rows; ++i) __builtin_prefetch(out + i * stride, 1);
  for (int64_t k = 0; k < length; k += kLanes<T>) {
    Vec<T> left[Rows];
    PK_UNROLL for (int i = 0; i < Rows; ++i) left[i] = load(a[i] + k);
    PK_UNROLL for (int j = 0; j < Cols; ++j) {
      Vec<T> right = load(b[j] + k);
#if defined(__AVX512F__) || (defined(__AVX2__) && PK_VECTOR_BYTES == 32)
      asm("" : "+v"(right));  // or GCC reloads it for every row, and loads become the limit
#endif
      PK_UNROLL for (int i = 0; i < Rows; ++i) total[i][j] += Op::apply(left[i], right);
    }
  }
  PK_UNROLL for (int i = 0; i < Rows; ++i) {
    PK_UNROLL for (int j = 0; j < Cols; j += 4) {
      const auto sums = sum4(total[i][j], total[i][j + 1], total[i][j + 2], total[i][j + 3]);
      Out* to = out + i * stride + j;
      if (j + 4 <= cols) {
        store(to, load<Out, 4>(to) + __builtin_convertvector(sums, Vec<Out, 4>));
      } else {
        for (int k = 0; j + k < cols; ++k) to[k] += sums[k];
      }
    }
  }
}

// Rows [first, end) of a against up to Cols rows of b from j on.
template <class Op, int Cols, class T, class Out>
PK_INLINE void add_strip(const Block<T>& a, int64_t first, int64_t end, const Block<T>& b,
                         int64_t j, Out* out, int64_t stride) {
  const int64_t cols = std::min<int64_t>(Cols, b.size() - j);
  const T* right[Cols];
  for (int k = 0; k < Cols; ++k) right[k] = b.rows[j + std::min<int64_t>(k, cols - 1)];
  // The next rows of b may be in main memory: each tile asks for a few of their cache lines.
  const int64_t lines = j + 2 * Cols <= b.size() ? a.length * sizeof(T) / 64 : 0;
  const int64_t lines_per_tile = ceil_div(lines * Op::kRows, end - first);
  int64_t i = first, line = 0;
  for (; i + Op::kRows <= end; i += Op::kRows) {
    for (const int64_t stop = std::min(lines, line + lines_per_tile); line < stop; ++line) {
      for (int k = Cols; k < 2 * Cols; ++k)
        __builtin_prefetch(b.rows[j + k] + line * (64 / sizeof(T)), 0, 2);
    }
    add_tile<Op, Op::kRows>(&a.rows[i], right, a.length, out + i * stride + j, stride, cols);
  }
  if (end - i == 2)
    add_tile<Op, 2>(&a.rows[i], right, a.length, out + i * stride + j, stride, cols);
  if (end - i == 1)
    add_tile<Op, 1>(&a.rows[i], right, a.length, out + i * stride + j, stride, cols);
}

// out[i * stride + j] += sum over k of Op(a[i][k], b[j][k]). If a and b are one object, only the
// entries with i <= j are meaningful.
template <class Op = Multiply, class T, class Out>
void add_products(const Block<T>& a, const Block<T>& b, Out* out, int64_t stride) {
  constexpr int64_t kPanel = 96;  // rows of a that stay in L2 while b streams past
  for (int64_t first = 0; first < a.size(); first += kPanel) {
    for (int64_t j = &a == &b ? first : 0; j < b.size(); j += kTileCols) {
      const int64_t end = std::min({first + kPanel, a.size(), &a == &b ? j + kTileCols : a.size()});
      if (kTileCols > 4 && b.size() - j > 4) {
        add_strip<Op, kTileCols>(a, first, end, b, j, out, stride);
      } else {
        add_strip<Op, 4>(a, first, end, b, j, out, stride);
      }
    }
  }
}

struct Range {
  int64_t begin, count;
};

// Part `index` of [0, total) cut into parts of `size`.
inline Range part(int64_t index, int64_t size, int64_t total) {
  return {index * size, std::min(size, total - index * size)};
}

// Tile `index` of an upper triangle, column by column, as (row, column).
inline std::pair<int64_t, int64_t> triangle_tile(int64_t index) {
  int64_t col = 0;
  while (index > col) index -= ++col;
  return {index, col};
}

constexpr int64_t triangle_size(int64_t side) { return side * (side + 1) / 2; }

// add_products over rows of whole matrices, a block of columns at a time.
template <class T, class Op = Multiply>
class Multiplier {
 public:
  // The same rows of the same matrix give the upper triangle only.
  template <class Out>
  void add(const Matrix& a, Range a_rows, const Matrix& b, Range b_rows, Range cols, Out* out,
           int64_t stride) {
    const bool gram = &a == &b && a_rows.begin == b_rows.begin;
    const int64_t depth = even_depth<T>(cols.count);
    for (int64_t done = 0; done < cols.count; done += depth) {
      const int64_t count = std::min(depth, cols.count - done);
      left_.load(a, a_rows.begin, a_rows.count, cols.begin + done, count);
      if (!gram) right_.load(b, b_rows.begin, b_rows.count, cols.begin + done, count);
      add_products<Op>(left_, gram ? left_ : right_, out, stride);
    }
  }

 private:
  Block<T> left_, right_;
};

}  // namespace pk
