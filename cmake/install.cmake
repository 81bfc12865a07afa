include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/kiln)
# LibTorch is rarely on the loader's path, so what is installed remembers where it was.
set_target_properties(kiln PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
# conda's linker looks for a library's own dependencies only inside its sysroot, unless it is told where they are.
target_link_options(kiln INTERFACE LINKER:-rpath-link,${TORCH_INSTALL_PREFIX}/lib)
install(TARGETS kiln EXPORT kilnTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/kiln TYPE INCLUDE)
install(EXPORT kilnTargets NAMESPACE kiln:: DESTINATION ${package_folder})

configure_package_config_file(cmake/kilnConfig.cmake.in kilnConfig.cmake INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(kilnConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/kilnConfig.cmake ${PROJECT_BINARY_DIR}/kilnConfigVersion.cmake
              cmake/find_torch.cmake DESTINATION ${package_folder})
