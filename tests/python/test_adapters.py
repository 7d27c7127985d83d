"""The adapters' stream order and errors, under the frameworks in fakes/."""

import threading

import cupy
import dunnage
import torch
from driver import MIB, Case, call, count, end_capture, fill, read, stream


class CuPy(Case):
    def setUp(self):
        super().setUp()
        self.pool = dunnage.Pool(0, limit="64M")
        self.malloc = dunnage.cupy.allocator(self.pool)

    def test_a_stream_reuses_its_memory_without_a_wait_and_another_does_not(self):
        waits, first, second = count("host_waits"), cupy.Stream(), cupy.Stream()
        with first:
            ptr = (memory := self.malloc(16 * MIB)).ptr
            fill(ptr, 1, first.ptr)
        with second:
            del memory
            self.assertNotEqual((_kept := self.malloc(16 * MIB)).ptr, ptr)
        with first:
            self.assertEqual(self.malloc(16 * MIB).ptr, ptr)
        self.assertEqual(count("host_waits"), waits)

    def test_what_fits_the_limit_is_given_even_if_garbage_holds_it(self):
        for mib in 40, 50, 60:
            cycle = [self.malloc(mib * MIB)]
            cycle.append(cycle)
            del cycle
        self.assertEqual(self.malloc(0).ptr, 0)
        for kind in (
            dunnage.OutOfMemoryError,
            cupy.cuda.memory.OutOfMemoryError,
            cupy.cuda.runtime.CUDARuntimeError,
        ):
            with self.assertRaisesRegex(kind, "limit"):
                self.malloc(65 * MIB)
        self.pool.close()
        with self.assertRaisesRegex(dunnage.Error, "closed"):
            self.malloc(1)

    def test_arrays_outlive_their_streams_and_the_allocator(self):
        streams, arrays = count("streams"), []
        for _ in range(100):
            with cupy.Stream():
                arrays.append(self.malloc(256))
        self.assertEqual(count("streams"), streams + 64)
        with cupy.ExternalStream(external := stream()):
            arrays.append(self.malloc(256))
        call("cuStreamDestroy_v2", external)
        del arrays[50:], self.malloc, arrays
        self.assertEqual(
            (self.pool.stats().live_buffers, count("streams")), (0, streams)
        )

    def test_a_collector_thread_leaves_a_capture_valid(self):
        arrays = [self.malloc(20 * MIB)]
        with cupy.Stream() as capturing:
            arrays.append(self.malloc(20 * MIB))
            call("cuStreamBeginCapture_v2", capturing.ptr, 0)
            (collector := threading.Thread(target=arrays.clear)).start()
            collector.join()
            graph = end_capture(capturing.ptr)
        call("cuGraphDestroy", graph)
        self.assertEqual(self.pool.stats().live_buffers, 0)

    def test_a_pool_of_another_device_is_refused(self):
        with self.assertRaisesRegex(ValueError, "current device is not the pool's"):
            dunnage.cupy.allocator(dunnage.Pool(1))(100)

    def test_without_a_pool_it_takes_the_default(self):
        with dunnage.Pool.default(0) as pool:
            _memory = dunnage.cupy.allocator()(100)
            self.assertEqual(pool.stats().live_bytes, 100)


class PyTorch(Case):
    def setUp(self):
        super().setUp()
        dunnage.torch.install()
        (self.whole,) = torch.installed
        self.addCleanup(dunnage.Pool.default(0).close)

    def test_record_stream_covers_work_that_is_queued_after_it(self):
        main, side = stream(), stream()
        for is_recorded in True, False:
            result, source = (self.whole.alloc(MIB, 0, main) for _ in range(2))
            fill(source, 1, main)
            call("cuStreamSynchronize", main)
            if is_recorded:
                self.whole.record_stream(source, side)
            call("cuMemcpyAsync", result, source, 8, side)
            self.whole.free(source, MIB, 0, main)
            for _ in range(8):
                fill(self.whole.alloc(MIB, 0, main), 2, main)
            for queue in main, side:
                call("cuStreamSynchronize", queue)
            self.assertEqual(read(result), 1 if is_recorded else 2)

    def test_failures_are_thrown_as_pytorchs_and_the_program_goes_on(self):
        with self.assertRaisesRegex(
            RuntimeError, "^OutOfMemoryError: CUDA out of memory. dunnage: "
        ):
            self.whole.alloc(1 << 39, 0, None)
        with self.assertRaisesRegex(RuntimeError, "^Error: dunnage: .*99"):
            self.whole.alloc(1, 99, None)
        self.whole.free(self.whole.alloc(MIB, 0, None), MIB, 0, None)
        self.assertGreater(dunnage.Pool.default(0).stats().reserved_bytes, 0)
        self.whole.empty_cache()
        self.assertEqual(dunnage.Pool.default(0).stats().reserved_bytes, 0)

    def test_a_mem_pool_gets_null_when_out_of_memory(self):
        segments = dunnage.torch.mem_pool()
        self.assertEqual(segments.alloc(1 << 39, 0, None), 0)
        self.assertNotEqual(segments.alloc(MIB, 0, None), 0)
        self.assertEqual(dunnage.Pool.default(0).stats().live_bytes, MIB)
