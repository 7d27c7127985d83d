! A periodic halo exchange, as a library would write it on dunnage.
!
! The field is cut along z into slabs of unequal depth. Each rank's workspace starts with its two halos, so that they
! are at the same offset on all ranks, and then has its slab. The halos are filled by NCCL, by window and by direct
! put, and every element is checked.
!
!   mpifort $PREFIX/include/dunnage.f90 $PREFIX/include/dunnage_mpi.f90 halo.f90 -ldunnage -lnccl -lcuda -o halo
!   mpirun -np 4 ./halo

! The few functions of the CUDA driver and NCCL that are needed. Each gives 0 on success.
module gpu
  use, intrinsic :: iso_c_binding
  implicit none

  integer(c_int), parameter :: NCCL_DOUBLE = 8, CU_STREAM_NON_BLOCKING = 1

  type, bind(c) :: nccl_id
    character(kind=c_char) :: bytes(128)
  end type

  interface
    integer(c_int) function cuInit(flags) bind(c, name="cuInit")
      import
      integer(c_int), value :: flags
    end function
    integer(c_int) function cuDeviceGetCount(count) bind(c, name="cuDeviceGetCount")
      import
      integer(c_int), intent(out) :: count
    end function
    integer(c_int) function cuDevicePrimaryCtxRetain(context, device) bind(c, name="cuDevicePrimaryCtxRetain")
      import
      type(c_ptr), intent(out) :: context
      integer(c_int), value :: device
    end function
    integer(c_int) function cuCtxSetCurrent(context) bind(c, name="cuCtxSetCurrent")
      import
      type(c_ptr), value :: context
    end function
    integer(c_int) function cuStreamCreate(stream, flags) bind(c, name="cuStreamCreate")
      import
      type(c_ptr), intent(out) :: stream
      integer(c_int), value :: flags
    end function
    integer(c_int) function cuStreamSynchronize(stream) bind(c, name="cuStreamSynchronize")
      import
      type(c_ptr), value :: stream
    end function
    integer(c_int) function cuStreamDestroy(stream) bind(c, name="cuStreamDestroy_v2")
      import
      type(c_ptr), value :: stream
    end function
    integer(c_int) function cuMemcpyAsync(to, from, bytes, stream) bind(c, name="cuMemcpyAsync")
      import
      type(c_ptr), value :: to, from, stream
      integer(c_size_t), value :: bytes
    end function
    integer(c_int) function ncclGetUniqueId(id) bind(c, name="ncclGetUniqueId")
      import
      type(nccl_id), intent(out) :: id
    end function
    integer(c_int) function ncclCommInitRank(comm, ranks, id, rank) bind(c, name="ncclCommInitRank")
      import
      type(c_ptr), intent(out) :: comm
      integer(c_int), value :: ranks, rank
      type(nccl_id), value :: id
    end function
    integer(c_int) function ncclCommDestroy(comm) bind(c, name="ncclCommDestroy")
      import
      type(c_ptr), value :: comm
    end function
    integer(c_int) function ncclGroupStart() bind(c, name="ncclGroupStart")
      import
    end function
    integer(c_int) function ncclGroupEnd() bind(c, name="ncclGroupEnd")
      import
    end function
    integer(c_int) function ncclSend(buffer, count, datatype, peer, comm, stream) bind(c, name="ncclSend")
      import
      type(c_ptr), value :: buffer, comm, stream
      integer(c_size_t), value :: count
      integer(c_int), value :: datatype, peer
    end function
    integer(c_int) function ncclRecv(buffer, count, datatype, peer, comm, stream) bind(c, name="ncclRecv")
      import
      type(c_ptr), value :: buffer, comm, stream
      integer(c_size_t), value :: count
      integer(c_int), value :: datatype, peer
    end function
  end interface
end module

program halo
  use dunnage
  use dunnage_mpi
  use gpu
  use mpi
  implicit none

  ! The field's points, and the planes in a halo.
  integer, parameter :: NX = 256, NY = 192, NZ = 23, DEPTH = 2
  integer(c_size_t), parameter :: PLANE_BYTES = 8 * NX * NY, HALO_POINTS = NX * NY * DEPTH
  ! The planes of a workspace at which its parts start.
  integer, parameter :: LOWER = 0, UPPER = DEPTH, SLAB = 2 * DEPTH

  integer :: rank, ranks, first, planes, error, trial = 0
  ! The ranks below and above.
  integer(c_int), target :: neighbours(2)
  type(c_ptr) :: stream, comm, pool, group
  type(c_ptr), target :: registrar

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  if (NZ / ranks < DEPTH) error stop "there are too many ranks for this field"
  first = NZ * rank / ranks
  planes = NZ * (rank + 1) / ranks - first
  neighbours = [modulo(rank - 1, ranks), modulo(rank + 1, ranks)]
  call start()

  call try_route("nccl", dunnage_workspace_options(registrars=c_loc(registrar), registrar_count=1))
  call try_route("window", dunnage_workspace_options(window=registrar))
  call try_route("put", dunnage_workspace_options(peers=DUNNAGE_PEERS_LISTED, peer_ranks=c_loc(neighbours), peer_count=2))

  call dunnage_check(dunnage_group_destroy(group))
  call dunnage_check(dunnage_registrar_close(registrar))
  call dunnage_check(dunnage_pool_destroy(pool))
  call MPI_Barrier(MPI_COMM_WORLD, error)
  call ok(ncclCommDestroy(comm))
  call ok(cuStreamDestroy(stream))
  call MPI_Finalize(error)

contains

  subroutine ok(code)
    integer(c_int), intent(in) :: code
    if (code /= 0) error stop "a call of CUDA or NCCL failed"
  end subroutine

  subroutine say(route, text)
    character(*), intent(in) :: route, text
    if (rank == 0) print "(4a)", "route ", route, ": ", text
    flush (6)
  end subroutine

  subroutine start()
    integer :: node, place
    integer(c_int) :: devices
    type(c_ptr) :: context
    type(nccl_id) :: id
    call MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, node, error)
    call MPI_Comm_rank(node, place, error)
    call MPI_Comm_free(node, error)
    call ok(cuInit(0))
    call ok(cuDeviceGetCount(devices))
    call ok(cuDevicePrimaryCtxRetain(context, mod(place, devices)))
    call ok(cuCtxSetCurrent(context))
    call ok(cuStreamCreate(stream, CU_STREAM_NON_BLOCKING))
    if (rank == 0) call ok(ncclGetUniqueId(id))
    call MPI_Bcast(id%bytes, size(id%bytes), MPI_BYTE, 0, MPI_COMM_WORLD, error)
    call ok(ncclCommInitRank(comm, ranks, id, rank))

    call dunnage_check(dunnage_pool_create(mod(place, devices), out=pool))
    call dunnage_check(dunnage_registrar_nccl(comm, out=registrar))
    call dunnage_check(dunnage_group_mpi(pool, MPI_COMM_WORLD, group))
  end subroutine

  ! The address of a plane of a workspace.
  type(c_ptr) function at(base, plane)
    type(c_ptr), intent(in) :: base
    integer, intent(in) :: plane
    at = transfer(transfer(base, 0_c_intptr_t) + plane * PLANE_BYTES, base)
  end function

  ! Runs one route on a workspace of its own. Fallbacks are the same on all ranks, so all take the same branch.
  subroutine try_route(route, options)
    character(*), intent(in) :: route
    type(dunnage_workspace_options), intent(in) :: options
    type(dunnage_workspace_info) :: info
    type(c_ptr) :: workspace, base
    character(:), allocatable :: fallback
    character(16) :: address
    integer :: step
    call say(route, "starting")
    call dunnage_check(dunnage_workspace_alloc(group, (SLAB + planes) * PLANE_BYTES, options, base, workspace))
    call dunnage_check(dunnage_workspace_get_info(workspace, info))
    fallback = dunnage_string(info%window_fallback)//dunnage_string(info%peer_fallback)
    if (fallback == "") then
      do step = 1, 3
        trial = trial + 1
        call fill(base)
        if (options%peers /= 0) then
          call exchange_by_put(workspace, base)
        else
          call exchange_by_nccl(base)
        end if
        call check(base)
      end do
      write (address, "(z0)") transfer(base, 0_c_intptr_t)
      call say(route, "right, workspace 0x"//trim(address))
    else
      call say(route, "not available: "//fallback)
    end if
    call dunnage_check(dunnage_workspace_free(workspace))
  end subroutine

  ! With two ranks both neighbours are the same one, so the order of the receives must mirror that of the sends.
  subroutine exchange_by_nccl(base)
    type(c_ptr), intent(in) :: base
    call ok(ncclGroupStart())
    call ok(ncclSend(at(base, SLAB), HALO_POINTS, NCCL_DOUBLE, neighbours(1), comm, stream))
    call ok(ncclSend(at(base, SLAB + planes - DEPTH), HALO_POINTS, NCCL_DOUBLE, neighbours(2), comm, stream))
    call ok(ncclRecv(at(base, UPPER), HALO_POINTS, NCCL_DOUBLE, neighbours(2), comm, stream))
    call ok(ncclRecv(at(base, LOWER), HALO_POINTS, NCCL_DOUBLE, neighbours(1), comm, stream))
    call ok(ncclGroupEnd())
    call ok(cuStreamSynchronize(stream))
  end subroutine

  subroutine exchange_by_put(workspace, base)
    type(c_ptr), intent(in) :: workspace, base
    type(c_ptr) :: below, above
    call dunnage_check(dunnage_workspace_peer(workspace, neighbours(1), below))
    call dunnage_check(dunnage_workspace_peer(workspace, neighbours(2), above))
    call MPI_Barrier(MPI_COMM_WORLD, error) ! The neighbours have finished with their halos.
    call ok(cuMemcpyAsync(at(below, UPPER), at(base, SLAB), DEPTH * PLANE_BYTES, stream))
    call ok(cuMemcpyAsync(at(above, LOWER), at(base, SLAB + planes - DEPTH), DEPTH * PLANE_BYTES, stream))
    call ok(cuStreamSynchronize(stream))
    call MPI_Barrier(MPI_COMM_WORLD, error) ! Their puts have arrived.
  end subroutine

  ! What the workspace holds after an exchange. No two points or trials have the same value.
  function expected() result(values)
    real(c_double) :: values(NX, NY, 0:SLAB + planes - 1)
    integer :: i, x, y, z(0:SLAB + planes - 1)
    z = modulo([(first - DEPTH + i, i=0, DEPTH - 1), (first + planes + i, i=0, DEPTH - 1), (first + i, i=0, planes - 1)], NZ)
    do concurrent(x=1:NX, y=1:NY, i=0:SLAB + planes - 1)
      values(x, y, i) = ((real(trial, c_double) * NZ + z(i)) * NY + y) * NX + x
    end do
  end function

  subroutine fill(base)
    type(c_ptr), intent(in) :: base
    real(c_double), allocatable, target :: host(:, :, :)
    allocate (host, source=expected())
    host(:, :, :SLAB) = -1
    call ok(cuMemcpyAsync(base, c_loc(host), size(host, 3) * PLANE_BYTES, stream))
    call ok(cuStreamSynchronize(stream))
  end subroutine

  subroutine check(base)
    type(c_ptr), intent(in) :: base
    real(c_double), allocatable, target :: host(:, :, :)
    allocate (host(NX, NY, SLAB + planes))
    call ok(cuMemcpyAsync(c_loc(host), base, size(host, 3) * PLANE_BYTES, stream))
    call ok(cuStreamSynchronize(stream))
    call dunnage_check(dunnage_group_agree(group, count(host /= expected()), "an element is wrong"//c_null_char))
  end subroutine
end program
