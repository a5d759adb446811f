cmake_minimum_required(VERSION 3.25)
project(sample CXX)

find_package(fusegrad 0.1 REQUIRED)
add_executable(layer_norm layer_norm.cpp)
target_link_libraries(layer_norm PRIVATE fusegrad::fusegrad)
