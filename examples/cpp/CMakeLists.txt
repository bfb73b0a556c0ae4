# See docs/deploy.md for the commands.
cmake_minimum_required(VERSION 3.18)
project(run_model CXX)

set(TORCH_OPS_LIBRARY "" CACHE FILEPATH "what torch_ops.library_path() returns")
set(TORCH_OPS_INCLUDE "" CACHE PATH "what torch_ops.include_path() returns")
if(NOT EXISTS "${TORCH_OPS_LIBRARY}" OR NOT EXISTS "${TORCH_OPS_INCLUDE}/torch_ops.h")
  message(FATAL_ERROR "Set TORCH_OPS_LIBRARY and TORCH_OPS_INCLUDE: see docs/deploy.md")
endif()
find_package(Torch REQUIRED)

add_executable(run_model main.cpp)
target_compile_features(run_model PRIVATE cxx_std_20)
target_include_directories(run_model PRIVATE "${TORCH_OPS_INCLUDE}")
target_link_libraries(run_model PRIVATE "${TORCH_OPS_LIBRARY}" ${TORCH_LIBRARIES})
# The old kind of run path also holds for the libraries that libtorch_ops.so needs.
target_link_options(run_model PRIVATE "LINKER:--as-needed" "LINKER:--disable-new-dtags")
