// Maps a large output's pages before a kernel writes it.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "parallel.h"

namespace pk {

// malloc maps a block of this size afresh every time, and a fault for each 4 KB costs several times
// what filling the page does.
constexpr int64_t kFreshBytes = 32 << 20;

// Asks for huge pages, and has the threads map different ones. It is advice about this block alone,
// and a system that declines it is merely slower.
inline void map_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes,
                      [[maybe_unused]] int threads) {
#ifdef __linux__
  constexpr int64_t kHuge = 2 << 20;
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack
  if (bytes < kFreshBytes) return;
  const int64_t skip = -reinterpret_cast<uintptr_t>(data) % kHuge, pages = (bytes - skip) / kHuge;
  char* first = static_cast<char*>(data) + skip;
  madvise(first, pages * kHuge, MADV_HUGEPAGE);
  parallel_for(pages, bytes, threads,
               [=](int64_t page) { madvise(first + page * kHuge, kHuge, kPopulateWrite); });
#endif
}

}  // namespace pk
