# See docs/deploy.md for the commands.
cmake_minimum_required(VERSION 3.18)
project(examples CXX)
find_package(torch_ops REQUIRED)

foreach(name run_package run_script train)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE torch_ops::torch_ops)
endforeach()
