"""Groups and heaps. mpirun starts it on two ranks."""

import unittest

import dunnage
from driver import MIB, Case, Communicator, call, count, end_capture, fill, read, stream
from mpi4py import MPI

world = MPI.COMM_WORLD
other = 1 - world.rank


class Heaps(Case):
    def setUp(self):
        super().setUp()
        self.comm, self.pool = (
            Communicator(world),
            dunnage.Pool(0, limit="256M" if world.rank else None),
        )

    def tearDown(self):
        self.pool.close()
        super().tearDown()
        self.assertEqual(
            [count(it) for it in ("nccl_windows", "nccl_records", "mappings")],
            [0, 0, 0],
        )
        self.comm.destroy()
        world.Barrier()

    def test_a_rank_writes_to_its_peer_in_a_group_over_mpi_or_nccl(self):
        for transport in world, self.comm:
            with (
                dunnage.Group(transport, self.pool) as group,
                group.heap(windows=[self.comm]) as heap,
            ):
                self.assertEqual((group.rank, group.size), (world.rank, 2))
                _first, array = (
                    heap.empty(1000 * (1 + world.rank), "u1"),
                    heap.empty((4, 4), "f4"),
                )
                window, offset = heap.window(array, self.comm)
                self.assertEqual(
                    (window != 0, offset), (True, world.allgather(offset)[other])
                )
                self.assertEqual(heap.stats().live_buffers, 2)
                theirs = array.peer(other)
                self.assertEqual(theirs.__cuda_array_interface__["data"][0], theirs.ptr)
                fill(theirs.ptr, 10 + world.rank)
                call("cuCtxSynchronize")
                world.Barrier()
                self.assertEqual(read(array.ptr), 10 + other)
            self.assertEqual(
                (read(theirs.ptr), count("nccl_windows")), (10 + world.rank, 0)
            )
            world.Barrier()

    def test_dropped_arrays_are_reused_and_trimmed(self):
        with dunnage.Group(world, self.pool).heap() as heap:
            for _ in range(20):
                heap.empty(64 * MIB, "u1")
            heap.trim()
            self.assertEqual(heap.stats().reserved_bytes, 0)

    def test_one_ranks_failure_is_raised_on_both(self):
        group = dunnage.Group(world, self.pool)
        with self.assertRaisesRegex(dunnage.Error, "rank 1.*not an NCCL communicator"):
            group.heap(windows=["wrong" if world.rank else self.comm])
        with self.assertRaisesRegex(MemoryError, "rank 1"):
            group.heap().empty(512 * MIB, "u1")

    def test_one_ranks_bad_argument_leaves_nobody_waiting(self):
        with dunnage.Group(world, self.pool).heap() as heap:
            for collective in heap.empty, heap.reserve:
                with self.assertRaises(ValueError if world.rank else dunnage.Error):
                    collective(-1 if world.rank else 8)
            self.assertEqual(heap.empty(8, "u1").nbytes, 8)

    def test_an_array_that_outlives_its_heap_breaks_no_capture(self):
        with dunnage.Group(world, self.pool).heap() as heap:
            arrays = [heap.empty(8), heap.empty(8)]
        call("cuStreamBeginCapture_v2", capturing := stream(), 0)
        arrays.clear()
        call("cuGraphDestroy", end_capture(capturing))

    def test_an_exception_on_one_rank_leaves_without_the_other(self):
        heap = dunnage.Group(world, self.pool).heap(windows=[self.comm])
        array = heap.empty(8, "u1")
        if world.rank == 0:
            with self.assertRaises(ZeroDivisionError), heap:
                1 / 0
        world.Barrier()
        fill(array.ptr, 3)
        self.assertEqual(read(array.ptr), 3)
        self.comm.destroy()


if not unittest.main(failfast=True, exit=False).result.wasSuccessful():
    world.Abort(1)
