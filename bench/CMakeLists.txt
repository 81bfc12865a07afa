add_library(bench_limits STATIC limits.cpp)
target_include_directories(bench_limits PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(bench_limits PUBLIC kiln_openmp)

add_executable(machine_limits machine_limits.cpp)
target_link_libraries(machine_limits PRIVATE bench_limits)

add_executable(long_run long_run.cpp)
target_link_libraries(long_run PRIVATE kiln::kiln)

add_executable(cpp_bench cpp_bench.cpp)
target_link_libraries(cpp_bench PRIVATE bench_limits kiln::kiln)

add_executable(many_sizes many_sizes.cpp)
target_link_libraries(many_sizes PRIVATE kiln::kiln)
