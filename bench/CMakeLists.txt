add_executable(machine_limits cpp/machine_limits.cpp)
target_link_libraries(machine_limits PRIVATE kiln_openmp)

foreach(program cpp_bench generate_tokens long_run many_sizes)
  add_executable(${program} cpp/${program}.cpp)
  target_link_libraries(${program} PRIVATE kiln::kiln)
endforeach()
target_link_libraries(generate_tokens PRIVATE nlohmann_json::nlohmann_json)
