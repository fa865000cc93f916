// Launches on a given device and stream. Addresses are integers, as torch gives them to Python.
#pragma once

#include <cstdint>
#include <vector>

namespace pk {

// `dtypes` has one code per view: 0 float32, 1 float64, 2 float16, 3 bfloat16.
void launch_row_sums(int device, uintptr_t stream, uintptr_t table, int64_t blocks, int64_t rows,
                     const std::vector<int>& dtypes, uintptr_t partial);

void launch_noised_sums(int device, uintptr_t stream, uintptr_t table, int64_t blocks, int64_t rows,
                        const std::vector<int>& dtypes, uintptr_t factors);

}  // namespace pk
