# The C, C++ and Fortran examples, against an installed dunnage:
#
#     cmake -S examples -B build -DCMAKE_PREFIX_PATH=PREFIX [-DWITHOUT_GPU=ON] && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(dunnage_examples C CXX Fortran)
option(WITHOUT_GPU "Build against the simulator's stand-in libraries" OFF)

find_package(dunnage 0.1 REQUIRED)

add_library(gpu INTERFACE)
if(WITHOUT_GPU)
  target_link_libraries(gpu INTERFACE dunnage::sim)
else()
  find_package(CUDAToolkit REQUIRED)
  find_path(NCCL_INCLUDE_DIR nccl.h REQUIRED)
  find_library(NCCL_LIBRARY nccl REQUIRED)
  target_include_directories(gpu INTERFACE ${NCCL_INCLUDE_DIR})
  target_link_libraries(gpu INTERFACE CUDA::cuda_driver ${NCCL_LIBRARY})
endif()

add_executable(workspace_c c/workspace.c)
target_link_libraries(workspace_c dunnage::dunnage gpu)

add_executable(workspace_cpp cpp/workspace.cpp)
target_link_libraries(workspace_cpp dunnage::static gpu)

add_executable(workspace_fortran ${dunnage_FORTRAN_SOURCE} fortran/workspace.f90)
target_link_libraries(workspace_fortran dunnage::dunnage gpu)
