# Defines the target kiln::torch and sets Torch_VERSION and TORCH_INSTALL_PREFIX, where LibTorch can be found. It serves
# both kiln's build and find_package(kiln), which sets kiln_torch_hint to the LibTorch that kiln was built with.
find_path(Torch_DIR TorchConfig.cmake HINTS ${kiln_torch_hint} PATH_SUFFIXES Torch share/cmake/Torch
          DOC "The folder that holds TorchConfig.cmake")
if(NOT EXISTS "${Torch_DIR}/TorchConfig.cmake")
  set(kiln_torch_problem "kiln cannot find LibTorch. Add its folder to CMAKE_PREFIX_PATH. For a PyTorch that pip \
installed, that is what `python -c 'import torch; print(torch.utils.cmake_prefix_path)'` prints.")
  return()
endif()

# conda's PyTorch reaches LibTorch through a link.
file(REAL_PATH "${Torch_DIR}" kiln_torch_config)
get_filename_component(TORCH_INSTALL_PREFIX "${kiln_torch_config}/../../.." ABSOLUTE)
file(STRINGS "${Torch_DIR}/TorchConfigVersion.cmake" Torch_VERSION REGEX "^set\\(PACKAGE_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" Torch_VERSION "${Torch_VERSION}")
if(TARGET kiln::torch)
  return()
endif()

add_library(kiln::torch INTERFACE IMPORTED)
if(TARGET torch)
  target_link_libraries(kiln::torch INTERFACE torch)
elseif(EXISTS "${TORCH_INSTALL_PREFIX}/lib/libtorch_cuda.so")
  # PyPI's PyTorch is built for CUDA, and its CMake package fails without a CUDA toolkit, which kiln has no use for.
  target_include_directories(kiln::torch INTERFACE "${TORCH_INSTALL_PREFIX}/include"
                                                   "${TORCH_INSTALL_PREFIX}/include/torch/csrc/api/include")
  target_link_libraries(kiln::torch INTERFACE "${TORCH_INSTALL_PREFIX}/lib/libtorch_cpu.so"
                                              "${TORCH_INSTALL_PREFIX}/lib/libc10.so")
else()
  set(Torch_DIR "${kiln_torch_config}")
  find_package(Torch REQUIRED)
  target_link_libraries(kiln::torch INTERFACE torch)
endif()
