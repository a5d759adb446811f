find_package(Python REQUIRED COMPONENTS Interpreter)
# Finding the folder without importing PyTorch is quicker, and needs none of its libraries.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(fusegrad_torch MODULE
  add_norm.cpp
  call.cpp
  dropout_mask.cpp
  embedding.cpp
  embedding_dot.cpp
  exports.cpp
  gemm.cpp
  layer_norm.cpp
  matmul.cpp
  norm_multiply_dropout.cpp
  sampled_softmax.cpp
  slices.cpp
  var_mean.cpp)
target_include_directories(fusegrad_torch SYSTEM PRIVATE ${torch_root}/include)
target_compile_definitions(fusegrad_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
# PyTorch loads its libraries privately, so this one must name the one whose functions it calls.
target_link_libraries(fusegrad_torch PRIVATE fusegrad fusegrad_internals ${CMAKE_DL_LIBS}
  ${torch_root}/lib/libtorch_cpu${CMAKE_SHARED_LIBRARY_SUFFIX})
if(LINUX)
  # Keeps the static CUDA runtime apart from PyTorch's.
  target_link_options(fusegrad_torch PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS fusegrad_torch LIBRARY DESTINATION fusegrad COMPONENT python)
