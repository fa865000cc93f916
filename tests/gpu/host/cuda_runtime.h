// Just enough of CUDA to run the kernels on the host, with one fiber for each thread of a block.
// A barrier hands over to the next fiber. A missing one shows in only one order of the threads, so
// every launch runs the order that PK_THREAD_ORDER names: "reverse", or else forward.
#pragma once

#include <math.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#define __device__
#define __global__
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};
inline dim3 threadIdx, blockIdx, gridDim;

enum cudaError_t { cudaSuccess };
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return ""; }

namespace host {

enum State { kReady, kAtShuffle, kAtBarrier, kDone };
struct Fiber {
  ucontext_t context;
  State state;
  double shuffled;
  char stack[1 << 15];
};
inline std::vector<Fiber> fibers;
inline ucontext_t scheduler;
inline std::function<void()> kernel;

inline void pause(State state) {
  fibers[threadIdx.x].state = state;
  if (state != kDone) swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

// Each warp runs on to the block's barrier by itself, so that a shuffle orders its own warp only.
inline void run_block(unsigned threads, bool reverse) {
  for (Fiber& fiber : fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, sizeof(fiber.stack)};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, [] { kernel(), pause(kDone); }, 0);
    fiber.state = kReady;
  }
  while (fibers[0].state != kDone) {
    for (unsigned warp = 0; warp < threads; warp += 32) {
      do {
        for (unsigned i = warp; i < warp + 32; ++i) {
          threadIdx.x = reverse ? threads - 1 - i : i;
          swapcontext(&scheduler, &fibers[threadIdx.x].context);
        }
      } while (fibers[threadIdx.x].state == kAtShuffle);
    }
    for (const Fiber& fiber : fibers) {
      if (fiber.state != fibers[0].state) std::abort();  // a barrier that not all threads reach
    }
  }
}

}  // namespace host

inline void __syncthreads() { host::pause(host::kAtBarrier); }

inline double __shfl_down_sync(unsigned, double value, unsigned step) {
  host::fibers[threadIdx.x].shuffled = value;
  host::pause(host::kAtShuffle);
  if (threadIdx.x % 32 + step < 32) value = host::fibers[threadIdx.x + step].shuffled;
  host::pause(host::kAtShuffle);
  return value;
}

inline void run_on_host(dim3 grid, unsigned threads, uintptr_t, std::function<void()> kernel) {
  const char* order = std::getenv("PK_THREAD_ORDER");
  host::fibers.resize(threads);
  host::kernel = kernel;
  gridDim = grid;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
      host::run_block(threads, order && std::string(order) == "reverse");
    }
  }
}
