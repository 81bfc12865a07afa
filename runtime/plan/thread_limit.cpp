#include "runtime/plan/thread_limit.h"

#include <ATen/Parallel.h>
#include <omp.h>

// LibTorch gives MKL a count of its own, which outranks OpenMP's. The symbol is null in a build without MKL.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::weak, gnu::visibility("default")]] int MKL_Set_Num_Threads_Local(int threads);

namespace kiln::runtime {

ThreadLimit::ThreadLimit(int threads) {
  if (threads <= 0 || threads >= at::get_num_threads()) return;
  previous_ = omp_get_max_threads();
  omp_set_num_threads(threads);
  if (MKL_Set_Num_Threads_Local != nullptr) previous_in_mkl_ = MKL_Set_Num_Threads_Local(threads);
}

ThreadLimit::~ThreadLimit() {
  if (previous_ == 0) return;
  omp_set_num_threads(previous_);
  if (MKL_Set_Num_Threads_Local != nullptr) MKL_Set_Num_Threads_Local(previous_in_mkl_);
}

}  // namespace kiln::runtime
