file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(fusegrad_torch MODULE ${sources})
target_include_directories(fusegrad_torch SYSTEM PRIVATE ${FUSEGRAD_TORCH_ROOT}/include)
target_compile_definitions(fusegrad_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
# PyTorch loads its libraries privately, so this one must name the one whose functions it calls.
target_link_libraries(fusegrad_torch PRIVATE fusegrad fusegrad_internals ${CMAKE_DL_LIBS}
  ${FUSEGRAD_TORCH_ROOT}/lib/libtorch_cpu${CMAKE_SHARED_LIBRARY_SUFFIX})
if(LINUX)
  # Keeps the static CUDA runtime apart from PyTorch's.
  target_link_options(fusegrad_torch PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS fusegrad_torch LIBRARY DESTINATION fusegrad COMPONENT python)
