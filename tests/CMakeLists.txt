find_package(GTest REQUIRED)

# Parsing <torch/torch.h> costs more than most test files do, so all of them share one precompiled header. GCC would
# not reuse it between a library built with -fPIC and an executable built with -fPIE.
set(CMAKE_POSITION_INDEPENDENT_CODE OFF)
file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(kiln_test_support STATIC ${support_sources})
target_link_libraries(kiln_test_support PUBLIC kiln_internal GTest::gtest_main)
target_compile_options(kiln_test_support PUBLIC -O0)
target_precompile_headers(kiln_test_support PRIVATE <torch/torch.h> <gtest/gtest.h>)

foreach(folder compiler serialize runtime)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*_test.cpp)
  if(sources)
    add_executable(${folder}_tests ${sources})
    target_link_libraries(${folder}_tests PRIVATE kiln_test_support)
    target_precompile_headers(${folder}_tests REUSE_FROM kiln_test_support)
    add_test(NAME ${folder} COMMAND ${folder}_tests)
    set_tests_properties(${folder} PROPERTIES
                         ENVIRONMENT "LSAN_OPTIONS=suppressions='${CMAKE_CURRENT_SOURCE_DIR}/support/known_leaks.txt'")
  endif()
endforeach()
foreach(tests serialize_tests runtime_tests)
  target_compile_definitions(${tests} PRIVATE KILN_KEPT_FILES="${CMAKE_CURRENT_SOURCE_DIR}/serialize/files")
endforeach()
target_link_libraries(serialize_tests PRIVATE ZLIB::ZLIB)
target_sources(runtime_tests PRIVATE ${PROJECT_SOURCE_DIR}/tools/npy.cpp)
target_link_libraries(runtime_tests PRIVATE nlohmann_json::nlohmann_json)
if(CMAKE_CROSSCOMPILING_EMULATOR)
  find_library(NVPL_BLAS libnvpl_blas_lp64_gomp.so.0 PATHS ${TORCH_INSTALL_PREFIX}/lib NO_CMAKE_FIND_ROOT_PATH REQUIRED)
  foreach(folder compiler serialize runtime)
    target_sources(${folder}_tests PRIVATE support/emulated/blas.cpp)
    target_link_libraries(${folder}_tests PRIVATE ${NVPL_BLAS})
  endforeach()
endif()
if(CMAKE_CROSSCOMPILING_EMULATOR OR CMAKE_CXX_FLAGS_RELEASE MATCHES -fsanitize)
  target_sources(runtime_tests PRIVATE support/slowed/clock.cpp)
  target_link_options(runtime_tests PRIVATE LINKER:--wrap=clock_gettime)
endif()

# kiln links only this CPU's back end, and compiler/instructions_test.cpp looks at the code for both families.
llvm_map_components_to_libnames(back_ends X86 AArch64)
find_program(LLVM_MCA NAMES llvm-mca-22 llvm-mca REQUIRED)
target_link_libraries(compiler_tests PRIVATE kiln_llvm ${back_ends})
target_compile_definitions(compiler_tests PRIVATE KILN_LLVM_MCA="${LLVM_MCA}")

# The README's program, which tools/test_readme.py runs.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md)
file(READ ${PROJECT_SOURCE_DIR}/README.md readme)
string(REGEX MATCH "```cpp\n([^`]*)```" _ "${readme}")
file(CONFIGURE OUTPUT readme.cpp CONTENT "@CMAKE_MATCH_1@" @ONLY)
add_executable(readme_program ${CMAKE_CURRENT_BINARY_DIR}/readme.cpp)
target_link_libraries(readme_program PRIVATE kiln_test_support)
target_precompile_headers(readme_program REUSE_FROM kiln_test_support)
set_target_properties(readme_program PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# python/test_real_time.py links it with Clang's RealtimeSanitizer.
add_library(real_time_stream STATIC real_time/stream.cpp)
set_target_properties(real_time_stream PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(real_time_stream PRIVATE kiln)

add_subdirectory(fuzz)
