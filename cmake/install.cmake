include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/abyssal)
install(TARGETS abyssal EXPORT abyssal INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/abyssal TYPE INCLUDE)
install(EXPORT abyssal NAMESPACE abyssal:: FILE abyssal-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(abyssal-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/abyssal-config.cmake.in abyssal-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/abyssal-config.cmake
              ${PROJECT_BINARY_DIR}/abyssal-config-version.cmake
        DESTINATION ${package_dir})
