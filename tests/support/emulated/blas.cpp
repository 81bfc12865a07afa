// PyPI's LibTorch for Arm comes with NVIDIA's BLAS, whose threads use atomics that a Cortex-A72 lacks. On one thread it
// can still give the tests eager's results there. kiln and the rest of LibTorch keep their threads.

extern "C" void nvpl_blas_set_num_threads(int count);

[[gnu::constructor]] static void keep_blas_on_one_thread() { nvpl_blas_set_num_threads(1); }
