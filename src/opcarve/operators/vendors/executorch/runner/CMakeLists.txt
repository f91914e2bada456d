# This links runner.cpp twice: with every portable kernel, and with those that EXECUTORCH_SELECT_OPS_YAML names.
cmake_minimum_required(VERSION 3.24)
project(runner CXX C)
set(CMAKE_CXX_STANDARD 17)

foreach(extension MODULE TENSOR DATA_LOADER FLAT_TENSOR NAMED_DATA_MAP)
  set(EXECUTORCH_BUILD_EXTENSION_${extension} ON CACHE BOOL "")
endforeach()
foreach(unused CPUINFO PTHREADPOOL EXECUTOR_RUNNER)
  set(EXECUTORCH_BUILD_${unused} OFF CACHE BOOL "")
endforeach()
set(EXECUTORCH_OPTIMIZE_SIZE ON CACHE BOOL "")
# The log names a kernel that is missing.
set(EXECUTORCH_ENABLE_LOGGING ON CACHE BOOL "")
# Left unset, the table of kernels is cut to the list's size, and the full runner shares it.
set(MAX_KERNEL_NUM 2000 CACHE STRING "")
add_subdirectory(${CHECKOUT} executorch EXCLUDE_FROM_ALL)

function(add_runner name kernels)
  add_executable(${name} runner.cpp)
  target_link_libraries(${name} PRIVATE executorch extension_module_static extension_tensor ${kernels})
  target_link_options(${name} PRIVATE -s -Wl,--gc-sections)
endfunction()
add_runner(full portable_ops_lib)
add_runner(reduced executorch_selected_kernels)
