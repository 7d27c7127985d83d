! The heap through the Fortran module, under MPI.
program heap_module
  use, intrinsic :: iso_c_binding
  use dunnage
  use dunnage_mpi
  use mpi
  implicit none
  type(c_ptr) :: pool, group, heap, buffer, there
  type(dunnage_heap_stats) :: stats
  type(dunnage_routes) :: routes
  integer :: rank, ranks, error

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  if (dunnage_pool_create(0, out=pool) /= DUNNAGE_OK) error stop "pool"
  if (dunnage_group_mpi(pool, MPI_COMM_WORLD, group) /= DUNNAGE_OK) error stop "group"
  if (dunnage_heap_create(group, out=heap) /= DUNNAGE_OK) error stop "heap"
  if (dunnage_heap_alloc(heap, 1024_c_size_t * (rank + 1), buffer) /= DUNNAGE_OK) error stop "alloc"
  if (dunnage_heap_get_stats(heap, stats) /= DUNNAGE_OK .or. stats%live_bytes /= 1024 * ranks) error stop "stats"
  if (dunnage_heap_get_routes(heap, c_null_ptr, routes) /= DUNNAGE_OK) error stop "routes"
  if (routes%why_not_direct(1) /= c_null_char .or. routes%why_not_put(1) == c_null_char) error stop "direct"
  if (dunnage_heap_peer(heap, buffer, mod(rank + 1, ranks), there) /= DUNNAGE_OK) error stop "peer"
  if (c_associated(there, buffer)) error stop "a peer has this rank's address"
  if (dunnage_free(buffer) /= DUNNAGE_OK) error stop "free"
  if (dunnage_heap_destroy(heap) /= DUNNAGE_OK) error stop "destroy"
  if (dunnage_group_destroy(group) /= DUNNAGE_OK) error stop "the group's end"
  if (dunnage_pool_destroy(pool) /= DUNNAGE_OK) error stop "the pool's end"
  call MPI_Finalize(error)
end program
