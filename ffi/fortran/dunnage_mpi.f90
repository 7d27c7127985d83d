! A dunnage group from an MPI communicator. Compile this file with your MPI, after dunnage.f90.
module dunnage_mpi
  use, intrinsic :: iso_c_binding
  use dunnage, only: dunnage_group_create
  use mpi
  implicit none
  private
  public :: dunnage_group_mpi

contains

  ! Collective. The group of an intracommunicator's ranks; with mpi_f08, pass comm%MPI_VAL. The group's collective
  ! calls are collectives on `comm`, which is not duplicated and must live until the last of them.
  function dunnage_group_mpi(pool, comm, out) result(status)
    type(c_ptr), intent(in) :: pool
    integer, intent(in) :: comm
    type(c_ptr), intent(inout) :: out
    integer(c_int32_t) :: status
    integer :: rank, ranks, error
    rank = -1
    ranks = -1
    call MPI_Comm_rank(comm, rank, error)
    call MPI_Comm_size(comm, ranks, error)
    status = dunnage_group_create(pool, int(rank, c_int), int(ranks, c_int), c_funloc(all_gather), &
                                  transfer(int(comm, c_intptr_t), c_null_ptr), out)
  end function

  ! `user` is the communicator's handle itself.
  integer(c_int) function all_gather(user, mine, everyones, bytes) bind(c, name="dunnage_mpi_fortran_all_gather")
    integer(c_intptr_t), value :: user
    integer(c_int8_t), intent(in) :: mine(*)
    integer(c_int8_t), intent(inout) :: everyones(*)
    integer(c_size_t), value :: bytes
    integer :: error
    call MPI_Allgather(mine, int(bytes), MPI_BYTE, everyones, int(bytes), MPI_BYTE, int(user), error)
    all_gather = merge(0, 1, error == MPI_SUCCESS)
  end function
end module
