if(FUSEGRAD_HAS_CUDA)
  message(FATAL_ERROR "The C++ tests run the CUDA kernels on the emulator: set FUSEGRAD_CUDA=OFF")
endif()

find_package(GTest REQUIRED)
add_executable(fusegrad_tests
  core/copy_test.cpp
  core/floats_test.cpp
  core/overlap_test.cpp
  core/philox_test.cpp
  emulator/emulator_test.cpp
  ops/add_norm_test.cpp
  ops/embedding_dot_test.cpp
  ops/embedding_test.cpp
  ops/helpers.cpp
  ops/layer_norm_test.cpp
  ops/matmul_direct_test.cpp
  ops/matmul_test.cpp
  ops/norm_multiply_dropout_test.cpp
  ops/slices_test.cpp
  ops/var_mean_test.cpp
  row/extremes_test.cpp
  row/planner_test.cpp
  support.cpp)
target_link_libraries(fusegrad_tests PRIVATE fusegrad fusegrad_internals GTest::gtest_main)

# Shards rather than a process for each case, of which there are many.
set(shards 4)
foreach(shard RANGE 1 ${shards})
  math(EXPR index "${shard} - 1")
  add_test(NAME shard_${shard} COMMAND fusegrad_tests --gtest_brief=1)
  set_tests_properties(shard_${shard} PROPERTIES
    ENVIRONMENT "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index}")
endforeach()
