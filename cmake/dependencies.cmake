find_package(Torch REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(ZLIB REQUIRED)
find_package(LLVM REQUIRED CONFIG)

# LLVM is linked statically with its symbols hidden, because a user's process often holds another one.
llvm_map_components_to_libnames(llvm_libraries orcjit passes native)
add_library(kiln_llvm INTERFACE)
target_include_directories(kiln_llvm SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS})
target_link_libraries(kiln_llvm INTERFACE ${llvm_libraries})
target_link_options(kiln_llvm INTERFACE LINKER:--exclude-libs,ALL LINKER:--gc-sections)
