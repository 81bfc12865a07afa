cmake_minimum_required(VERSION 3.25)
project(kiln VERSION 0.1.0 LANGUAGES C CXX)

option(KILN_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(KILN_BUILD_EXAMPLES "Build the examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(KILN_BUILD_TOOLS "Build the kiln command" ${PROJECT_IS_TOP_LEVEL})
option(KILN_BUILD_PYTHON "Build the Python package" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/dependencies.cmake)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

# One object library for each group of folders that may see the same dependencies.
function(kiln_add_layer name)
  list(TRANSFORM ARGN APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  add_library(${name} OBJECT ${sources})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
endfunction()

kiln_add_layer(kiln_compiler compiler/ir compiler/decompose compiler/passes compiler/lower)
kiln_add_layer(kiln_codegen compiler/codegen)
kiln_add_layer(kiln_serialize serialize)
kiln_add_layer(kiln_runtime compiler/trace runtime)
target_link_libraries(kiln_codegen PRIVATE kiln_llvm)
target_link_libraries(kiln_serialize PRIVATE torch nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_compile_definitions(kiln_serialize PRIVATE KILN_VERSION="${PROJECT_VERSION}")
target_link_libraries(kiln_runtime PRIVATE torch OpenMP::OpenMP_CXX)
set(kiln_layers kiln_compiler kiln_codegen kiln_serialize kiln_runtime)

# The same objects with their internal names visible, for the tests, the command and the Python module.
add_library(kiln_internal STATIC)
target_link_libraries(kiln_internal PRIVATE ${kiln_layers} PUBLIC torch)
target_include_directories(kiln_internal PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)

add_library(kiln SHARED)
add_library(kiln::kiln ALIAS kiln)
target_link_libraries(kiln PRIVATE ${kiln_layers} kiln_llvm PUBLIC torch)
target_include_directories(kiln PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

if(KILN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
