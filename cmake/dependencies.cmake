if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/scripts/wheel_torch.py"
                  OUTPUT_VARIABLE torch_package OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(Torch_DIR "${torch_package}/share/cmake/Torch")
endif()
include(${CMAKE_CURRENT_LIST_DIR}/find_torch.cmake)
if(NOT TARGET kiln::torch)
  message(FATAL_ERROR "${kiln_torch_problem}")
elseif(Torch_VERSION VERSION_LESS 2.13)
  # Earlier ones lack the storage hook by which kiln sees a write to a weight.
  message(FATAL_ERROR "kiln needs PyTorch 2.13 or later, but ${TORCH_INSTALL_PREFIX} is ${Torch_VERSION}.")
endif()

find_package(nlohmann_json 3.11 REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(ZLIB REQUIRED)
find_package(LLVM 22.1 CONFIG QUIET PATHS /usr/lib/llvm-22)
if(NOT LLVM_FOUND)
  message(FATAL_ERROR "kiln needs LLVM 22's static libraries, and found these versions: [${LLVM_CONSIDERED_VERSIONS}]. "
                      "Install Debian's llvm-22-dev or conda-forge's llvmdev, or add LLVM's folder to CMAKE_PREFIX_PATH.")
endif()

# Its CRC-32 is several times as fast as zlib's. Where it has a static library, a wheel needs no other at run time.
find_path(DEFLATE_INCLUDE_DIR libdeflate.h REQUIRED)
find_library(DEFLATE_LIBRARY NAMES libdeflate.a deflate NAMES_PER_DIR REQUIRED)
add_library(kiln_deflate INTERFACE)
target_include_directories(kiln_deflate SYSTEM INTERFACE ${DEFLATE_INCLUDE_DIR})
target_link_libraries(kiln_deflate INTERFACE ${DEFLATE_LIBRARY})

# Only xxHash's header is used, so nothing needs its library at run time.
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
add_library(kiln_xxhash INTERFACE)
target_include_directories(kiln_xxhash SYSTEM INTERFACE ${XXHASH_INCLUDE_DIR})

# PyPI's PyTorch brings GCC's OpenMP with it, and that copy is the one that a process loads.
add_library(kiln_openmp INTERFACE)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND EXISTS "${TORCH_INSTALL_PREFIX}/lib/libgomp.so.1")
  target_compile_options(kiln_openmp INTERFACE ${OpenMP_CXX_FLAGS})
  target_link_libraries(kiln_openmp INTERFACE "${TORCH_INSTALL_PREFIX}/lib/libgomp.so.1")
else()
  target_link_libraries(kiln_openmp INTERFACE OpenMP::OpenMP_CXX)
endif()

# LLVM is linked statically with its symbols hidden, because a user's process often holds another one. Debian's names
# shared libraries, such as Z3, that only its unused parts need.
llvm_map_components_to_libnames(llvm_libraries orcjit passes native)
add_library(kiln_llvm INTERFACE)
target_include_directories(kiln_llvm SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS})
target_link_libraries(kiln_llvm INTERFACE ${llvm_libraries})
target_link_options(kiln_llvm INTERFACE LINKER:--exclude-libs,ALL LINKER:--gc-sections LINKER:--as-needed)
