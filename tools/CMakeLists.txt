find_package(CLI11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(kiln_command ${sources})
target_link_libraries(kiln_command PRIVATE kiln_internal CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(kiln_command PRIVATE KILN_VERSION="${PROJECT_VERSION}")
# The time goes into the plans, not into the command. One file parses LibTorch's headers once.
set_target_properties(kiln_command PROPERTIES OUTPUT_NAME kiln RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
                                              UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(kiln_command PRIVATE -O1)

if(SKBUILD)
  # python/_kiln_command.py starts it.
  install(TARGETS kiln_command RUNTIME DESTINATION kiln/bin COMPONENT python)
  install(FILES ../python/_kiln_command.py DESTINATION . COMPONENT python)
else()
  set_target_properties(kiln_command PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS kiln_command)
endif()
