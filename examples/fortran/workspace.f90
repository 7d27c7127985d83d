! Workspace that is registered with an NCCL communicator before it is handed out.
!
!     gfortran $(pkg-config --variable=fortran_source dunnage) workspace.f90 $(pkg-config --libs dunnage) -Wl,-rpath,$(dunnage paths lib) -lnccl -lcuda
!
! Without a GPU, add the package dunnage-sim in place of the last two. One rank keeps this short.
program workspace
  use, intrinsic :: iso_c_binding
  use dunnage
  implicit none

  ! NVHPC's modules declare CUDA and NCCL. Other compilers need interfaces such as these.
  type, bind(c) :: nccl_id
    character(kind=c_char) :: bytes(128)
  end type
  interface
    integer(c_int) function cuDevicePrimaryCtxRetain(context, device) bind(c, name="cuDevicePrimaryCtxRetain")
      import
      type(c_ptr) :: context
      integer(c_int), value :: device
    end function
    integer(c_int) function cuCtxSetCurrent(context) bind(c, name="cuCtxSetCurrent")
      import
      type(c_ptr), value :: context
    end function
    integer(c_int) function cuMemcpy(to, from, bytes) bind(c, name="cuMemcpy")
      import
      type(c_ptr), value :: to, from
      integer(c_size_t), value :: bytes
    end function
    integer(c_int) function ncclGetUniqueId(id) bind(c, name="ncclGetUniqueId")
      import
      type(nccl_id) :: id
    end function
    integer(c_int) function ncclCommInitRank(comm, ranks, id, rank) bind(c, name="ncclCommInitRank")
      import
      type(c_ptr) :: comm
      integer(c_int), value :: ranks, rank
      type(nccl_id), value :: id
    end function
    integer(c_int) function ncclAllGather(from, to, count, datatype, comm, stream) bind(c, name="ncclAllGather")
      import
      type(c_ptr), value :: from, to, comm, stream
      integer(c_size_t), value :: count
      integer(c_int), value :: datatype
    end function
    integer(c_int) function ncclCommDestroy(comm) bind(c, name="ncclCommDestroy")
      import
      type(c_ptr), value :: comm
    end function
  end interface

  integer(c_size_t), parameter :: n = 100000
  integer(c_int), parameter :: ncclDouble = 8
  real(c_double), target, save :: sent(n), received(n)
  type(c_ptr) :: context, comm, pool, nccl, send, receive
  type(nccl_id) :: id
  type(dunnage_pool_options) :: options
  type(dunnage_pool_stats) :: stats
  integer :: step

  options%limit = 2_c_size_t**30
  call dunnage_check(dunnage_pool_create(0, options, pool))

  if (cuDevicePrimaryCtxRetain(context, 0) /= 0) error stop "cuDevicePrimaryCtxRetain"
  if (cuCtxSetCurrent(context) /= 0) error stop "cuCtxSetCurrent"
  if (ncclGetUniqueId(id) /= 0) error stop "ncclGetUniqueId"
  if (ncclCommInitRank(comm, 1, id, 0) /= 0) error stop "ncclCommInitRank"

  call dunnage_check(dunnage_registrar_nccl(comm, out=nccl))
  call dunnage_check(dunnage_pool_attach(pool, nccl))

  ! Only the first step calls the driver's allocator and ncclCommRegister.
  do step = 1, 10
    sent = step
    call dunnage_check(dunnage_alloc(pool, c_sizeof(sent), send))
    call dunnage_check(dunnage_alloc(pool, c_sizeof(sent), receive))
    if (cuMemcpy(send, c_loc(sent), c_sizeof(sent)) /= 0) error stop "cuMemcpy"
    if (ncclAllGather(send, receive, n, ncclDouble, comm, c_null_ptr) /= 0) error stop "ncclAllGather"
    if (cuMemcpy(c_loc(received), receive, c_sizeof(sent)) /= 0) error stop "cuMemcpy"
    if (any(nint(received) /= step)) error stop "the wrong data arrived"
    call dunnage_check(dunnage_free(send))
    call dunnage_check(dunnage_free(receive))
  end do

  call dunnage_check(dunnage_pool_get_stats(pool, stats))
  print "(i0, a, i0, a)", stats%allocations, " buffers took ", stats%registrations, " registration(s)"

  call dunnage_check(dunnage_registrar_close(nccl)) ! before the communicator goes
  call dunnage_check(dunnage_pool_destroy(pool))
  if (ncclCommDestroy(comm) /= 0) error stop "ncclCommDestroy"
end program
