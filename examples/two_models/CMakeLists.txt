cmake_minimum_required(VERSION 3.16)
project(two_models C)

set(BUILDS "${CMAKE_CURRENT_SOURCE_DIR}/../../out" CACHE PATH "The folder that holds the two builds")
add_subdirectory("${BUILDS}/encoder" encoder EXCLUDE_FROM_ALL)
add_subdirectory("${BUILDS}/scorer" scorer EXCLUDE_FROM_ALL)

add_executable(two_models main.c)
target_link_libraries(two_models PRIVATE encoder scorer)
