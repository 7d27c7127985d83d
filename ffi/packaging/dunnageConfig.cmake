# dunnage::dunnage         the shared library, with dunnage.h and dunnage.hpp
# dunnage::static          the static library
# dunnage::sim             the stand-ins for the CUDA driver and NCCL, with their headers
# dunnage_FORTRAN_SOURCE   the Fortran module, to add to your sources
# dunnage_SIM_DIR          the stand-ins' folder, for LD_LIBRARY_PATH

get_filename_component(_dunnage_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_dunnage_prefix "${_dunnage_prefix}/../../.." ABSOLUTE)
set(dunnage_FORTRAN_SOURCE "${_dunnage_prefix}/include/dunnage.f90")
set(dunnage_SIM_DIR "${_dunnage_prefix}/lib/dunnage/sim")

if(NOT TARGET dunnage::dunnage)
  add_library(dunnage::dunnage SHARED IMPORTED)
  set_target_properties(dunnage::dunnage PROPERTIES
    IMPORTED_LOCATION "${_dunnage_prefix}/lib/libdunnage.so.@MAJOR@"
    IMPORTED_SONAME "libdunnage.so.@MAJOR@"
    INTERFACE_INCLUDE_DIRECTORIES "${_dunnage_prefix}/include")

  add_library(dunnage::static STATIC IMPORTED)
  set_target_properties(dunnage::static PROPERTIES
    IMPORTED_LOCATION "${_dunnage_prefix}/lib/libdunnage.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_dunnage_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m")

  add_library(dunnage::sim INTERFACE IMPORTED)
  set_target_properties(dunnage::sim PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${dunnage_SIM_DIR}/include"
    INTERFACE_LINK_LIBRARIES "${dunnage_SIM_DIR}/libnccl.so.2;${dunnage_SIM_DIR}/libcuda.so.1")
endif()

unset(_dunnage_prefix)
