if(FUSEGRAD_HAS_CUDA)
  message(FATAL_ERROR "The C++ tests run the CUDA kernels on the emulator: set FUSEGRAD_CUDA=OFF")
endif()

find_package(GTest REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(fusegrad_tests ${sources} ops/helpers.cpp support.cpp)
target_link_libraries(fusegrad_tests PRIVATE fusegrad fusegrad_internals GTest::gtest_main)

# Shards rather than a process for each case, of which there are many.
set(shards 4)
foreach(shard RANGE 1 ${shards})
  math(EXPR index "${shard} - 1")
  add_test(NAME shard_${shard} COMMAND fusegrad_tests --gtest_brief=1)
  set_tests_properties(shard_${shard} PROPERTIES
    ENVIRONMENT "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index}")
endforeach()
