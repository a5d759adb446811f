# A source's name says how it is compiled.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cpp)
# Once per instruction set.
file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS kernels.cpp *_simd.cpp)
list(REMOVE_ITEM host_sources ${simd_sources})
# By nvcc or, for the tests, as C++ on the emulator.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS *.cu)
list(FILTER kernel_sources EXCLUDE REGEX "/core/cuda/runtime.cu$")
# The same, but for sm_90a whatever the build's architectures: no other chip launches them.
file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS *_sm90.cu)
list(REMOVE_ITEM kernel_sources ${hopper_sources})

# What everything that sees the private headers is compiled with.
add_library(fusegrad_internals INTERFACE)
target_include_directories(fusegrad_internals INTERFACE ${PROJECT_SOURCE_DIR}/include .)
# Multiplies and adds fuse only where the source says so: a value that is computed twice, as the
# two passes over a row do, must come out the same both times.
set(cxx_options -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra
                -Wno-missing-field-initializers)
set(cuda_options --fmad=false --expt-relaxed-constexpr -Xfatbin=-compress-all)
if(FUSEGRAD_STRICT)
  list(APPEND cxx_options -Werror)
  list(APPEND cuda_options -Werror=all-warnings -Xptxas=--warn-on-spills,--warning-as-error)
endif()
target_compile_options(fusegrad_internals INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>" "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")

add_library(fusegrad STATIC ${host_sources})
add_library(fusegrad::fusegrad ALIAS fusegrad)
target_include_directories(fusegrad PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(fusegrad PUBLIC cxx_std_20)
target_link_libraries(fusegrad PRIVATE $<BUILD_INTERFACE:fusegrad_internals>)

function(add_instruction_set name number)
  add_library(fusegrad_${name} OBJECT ${simd_sources})
  target_link_libraries(fusegrad_${name} PRIVATE fusegrad_internals)
  target_compile_definitions(fusegrad_${name} PRIVATE
    FUSEGRAD_ISA=${number} FUSEGRAD_ISA_NAMESPACE=${name})
  target_compile_options(fusegrad_${name} PRIVATE ${ARGN})
  target_sources(fusegrad PRIVATE $<TARGET_OBJECTS:fusegrad_${name}>)
endfunction()

add_instruction_set(baseline 0)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 1 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 2 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()

set(cuda_version "")
set(cuda_architectures "")
if(FUSEGRAD_HAS_CUDA)
  set(cuda_version ${CMAKE_CUDA_COMPILER_VERSION})
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " cuda_architectures)
  target_sources(fusegrad PRIVATE ${kernel_sources} core/cuda/runtime.cu)
  add_library(fusegrad_hopper OBJECT ${hopper_sources})
  set_target_properties(fusegrad_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(fusegrad_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  target_link_libraries(fusegrad_hopper PRIVATE fusegrad_internals)
  target_sources(fusegrad PRIVATE $<TARGET_OBJECTS:fusegrad_hopper>)
  target_link_libraries(fusegrad PRIVATE CUDA::cudart_static)
  target_compile_definitions(fusegrad_internals INTERFACE FUSEGRAD_WITH_CUDA)
elseif(FUSEGRAD_TESTS)
  list(APPEND kernel_sources ${hopper_sources})
  set_source_files_properties(${hopper_sources} PROPERTIES COMPILE_OPTIONS -Wno-psabi)
  set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
  target_sources(fusegrad PRIVATE ${kernel_sources} ${PROJECT_SOURCE_DIR}/tests/cpp/emulator/runtime.cpp)
  target_include_directories(fusegrad_internals INTERFACE ${PROJECT_SOURCE_DIR}/tests/cpp)
  target_compile_definitions(fusegrad_internals INTERFACE FUSEGRAD_WITH_CUDA FUSEGRAD_EMULATE_CUDA)
endif()

string(REGEX REPLACE "[\"\\;]" " " why_no_cuda "${FUSEGRAD_WHY_NO_CUDA}")
set_property(SOURCE core/info.cpp PROPERTY COMPILE_DEFINITIONS
  FUSEGRAD_VERSION="${PROJECT_VERSION}"
  FUSEGRAD_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  "FUSEGRAD_WHY_NO_CUDA=\"${why_no_cuda}\""
  FUSEGRAD_CUDA_VERSION="${cuda_version}"
  FUSEGRAD_CUDA_ARCHITECTURES="${cuda_architectures}")
