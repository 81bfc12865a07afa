# The parsers need little of the compiler, and the rest of it would double the time of an instrumented build.
add_library(kiln_fuzz_targets STATIC targets.cpp ${PROJECT_SOURCE_DIR}/tools/npy.cpp
                                     ${PROJECT_SOURCE_DIR}/compiler/ir/dtype.cpp ${PROJECT_SOURCE_DIR}/compiler/ir/layout.cpp)
target_link_libraries(kiln_fuzz_targets PUBLIC kiln_serialize kiln::torch)

add_executable(fuzz_corpus_tests corpus_test.cpp ../support/scratch_folder.cpp)
target_link_libraries(fuzz_corpus_tests PRIVATE kiln_fuzz_targets GTest::gtest_main)
target_compile_definitions(fuzz_corpus_tests PRIVATE KILN_CORPUS="${CMAKE_CURRENT_SOURCE_DIR}/corpus")
add_test(NAME fuzz_corpus COMMAND fuzz_corpus_tests)

if(KILN_BUILD_FUZZERS)
  add_custom_target(fuzzers)
  foreach(name npy pickle program zip)
    add_executable(fuzz_${name} entry.cpp)
    target_compile_definitions(fuzz_${name} PRIVATE KILN_FUZZ_TARGET=${name})
    target_link_libraries(fuzz_${name} PRIVATE kiln_fuzz_targets -fsanitize=fuzzer)
    add_dependencies(fuzzers fuzz_${name})
  endforeach()
endif()
