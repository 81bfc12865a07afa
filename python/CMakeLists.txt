find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_library(TORCH_PYTHON_LIBRARY torch_python PATHS "${TORCH_INSTALL_PREFIX}/lib" NO_DEFAULT_PATH REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
# pybind11 comes with PyTorch's headers, in the version that PyTorch was built with.
Python_add_library(kiln_python MODULE WITH_SOABI ${sources})
target_link_libraries(kiln_python PRIVATE kiln_internal ${TORCH_PYTHON_LIBRARY})
target_compile_options(kiln_python PRIVATE -fno-plt)

# The build tree holds an importable package: the module, beside links to the sources, so that edits need no build.
set(package "${PROJECT_BINARY_DIR}/python/kiln")
set_target_properties(kiln_python PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY "${package}"
                                             INSTALL_RPATH "$ORIGIN/../torch/lib")
file(MAKE_DIRECTORY "${package}")
file(GLOB entries CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/kiln" kiln/*)
list(REMOVE_ITEM entries __pycache__)
foreach(entry IN LISTS entries)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/kiln/${entry}" "${package}/${entry}" SYMBOLIC)
endforeach()

# The module works only with the PyTorch that it was built against, which the package checks before importing it.
file(CONFIGURE OUTPUT "${package}/_build.py"
     CONTENT "VERSION = \"${PROJECT_VERSION}\"\nTORCH_VERSION = \"${Torch_VERSION}\"\n")

install(TARGETS kiln_python LIBRARY DESTINATION kiln COMPONENT python EXCLUDE_FROM_ALL)
install(FILES "${package}/_build.py" DESTINATION kiln COMPONENT python EXCLUDE_FROM_ALL)
