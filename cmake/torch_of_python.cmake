# Defines the `torch` target from the PyTorch of the Python that a wheel is built for.
find_package(Python 3.12 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import torch; print(torch.__path__[0], torch.__version__.partition('+')[0], torch.utils.cmake_prefix_path, sep=';')"
  OUTPUT_VARIABLE torch_facts OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT torch_facts TORCH_INSTALL_PREFIX Torch_VERSION torch_cmake_prefix)

if(EXISTS "${TORCH_INSTALL_PREFIX}/include/ATen")
  # PyPI's PyTorch is built for CUDA, and its CMake package fails without a CUDA toolkit, which kiln has no use for.
  add_library(torch INTERFACE IMPORTED)
  target_include_directories(torch INTERFACE "${TORCH_INSTALL_PREFIX}/include"
                                             "${TORCH_INSTALL_PREFIX}/include/torch/csrc/api/include")
  target_link_libraries(torch INTERFACE "${TORCH_INSTALL_PREFIX}/lib/libtorch_cpu.so"
                                        "${TORCH_INSTALL_PREFIX}/lib/libc10.so")
else()
  find_package(Torch REQUIRED HINTS "${torch_cmake_prefix}")
endif()
