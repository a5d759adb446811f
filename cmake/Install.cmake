# The package that `find_package(fusegrad)` finds. The wheel takes only the component `python`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/fusegrad)
configure_file(cmake/fusegradConfig.cmake.in fusegradConfig.cmake @ONLY)
# A later release serves every program that an earlier one did.
write_basic_package_version_file(fusegradConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS fusegrad EXPORT fusegradTargets
  ARCHIVE COMPONENT cpp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/fusegrad TYPE INCLUDE COMPONENT cpp)
install(EXPORT fusegradTargets NAMESPACE fusegrad:: DESTINATION ${package_folder} COMPONENT cpp)
install(FILES ${PROJECT_BINARY_DIR}/fusegradConfig.cmake
              ${PROJECT_BINARY_DIR}/fusegradConfigVersion.cmake
  DESTINATION ${package_folder} COMPONENT cpp)
