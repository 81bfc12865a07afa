#pragma once

namespace kiln::runtime {

/// Caps the threads of the ATen ops that this thread calls, while it lives. 0 leaves them as they are.
class ThreadLimit {
 public:
  explicit ThreadLimit(int threads);
  ~ThreadLimit();
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;

 private:
  int previous_ = 0;
  int previous_in_mkl_ = 0;
};

}  // namespace kiln::runtime
