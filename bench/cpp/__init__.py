"""The benchmarks that are C++ programs."""
