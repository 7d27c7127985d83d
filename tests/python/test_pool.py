"""Pools, attachments, errors and reports."""

import copy
import ctypes as c
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import dunnage
from driver import MIB, Case, Communicator, count, fill, read
from dunnage import raw


def info(pool):
    raw.pool_get_info(pool, found := raw.pool_info())
    return found


class Pools(Case):
    def test_sizes_are_read_as_in_the_settings(self):
        for given in (
            "1.5G",
            " 1.5 gib ",
            "1536MB",
            "1610612736",
            1536 * MIB,
            1.5 * 2**30,
        ):
            self.assertEqual(info(dunnage.Pool(0, limit=given)).limit, 1536 * MIB)
        self.assertEqual(info(dunnage.Pool(0, limit="Unlimited")).limit, 2**64 - 1)

    def test_a_bad_option_is_named(self):
        for name, value in [
            ("limit", it) for it in ("lots", "1.5", "", 0, -1, 2**64)
        ] + [("backing", "disk")]:
            with self.assertRaisesRegex(ValueError, f"{name} is"):
                dunnage.Pool(0, **{name: value})
        with self.assertRaisesRegex(ValueError, "device is"):
            dunnage.Pool(2**32)
        with self.assertRaises(dunnage.Error) as caught:
            dunnage.Pool(99)
        self.assertEqual(caught.exception.status, raw.ERROR_NO_DEVICE)
        with self.assertRaisesRegex(TypeError, "no field 'limt'"):
            raw.pool_options(limt=1)

    def test_running_out_is_a_memory_error_and_freed_arrays_make_room(self):
        pool = dunnage.Pool(0, limit="32M")
        with self.assertRaisesRegex(MemoryError, "limit"):
            pool.empty(64 * MIB, "u1")
        for _ in range(5):
            self.assertEqual(pool.empty(20 * MIB, "u1").nbytes, 20 * MIB)

    def test_reserve_trim_and_keeping_nothing_idle(self):
        with dunnage.Pool(0, max_idle=0) as pool:
            self.assertEqual(info(pool).max_idle, 1)
            pool.reserve("16M")
            self.assertEqual(pool.stats().reserved_bytes, 16 * MIB)
            pool.trim()
            self.assertIn(" reserved_bytes=0,", repr(pool.stats()))

    def test_an_array_outlives_its_pool(self):
        before = count("mappings")
        with dunnage.Pool(0) as pool:
            array = pool.empty(8, "u1")
        pool.close()
        with self.assertRaisesRegex(dunnage.Error, "closed"):
            pool.empty(8)
        fill(array.ptr, 7)
        self.assertEqual(read(array.ptr), 7)
        del array
        self.assertEqual(count("mappings"), before)

    def test_owners_are_not_copied(self):
        pool = dunnage.Pool(0)
        for owner in pool, pool.empty(1):
            with self.assertRaisesRegex(TypeError, "cannot be copied"):
                copy.copy(owner)

    def test_a_forked_child_frees_nothing(self):
        array = dunnage.Pool(0).empty(1)
        if (child := os.fork()) == 0:
            del array
            os._exit(len(self.ignored))
        self.assertEqual(os.waitpid(child, 0)[1], 0)

    def test_the_report_has_labels(self):
        with (
            dunnage.Pool(0).empty(8, label="pencil"),
            tempfile.TemporaryDirectory() as folder,
        ):
            self.assertIn("pencil", str(dunnage.snapshot()))
            dunnage.report(page := Path(folder, "page.html"))
            self.assertIn("pencil", page.read_text())
            with self.assertRaisesRegex(OSError, "cannot write"):
                dunnage.report(Path(folder, "missing", "page.html"))


class Attachments(Case):
    def test_each_form_of_communicator_is_registered_for_the_block(self):
        comm, pool = Communicator(), dunnage.Pool(0)
        for form in comm, SimpleNamespace(ptr=comm.comm), comm.comm:
            with pool.attach(form), pool.empty(8):
                self.assertEqual(count("nccl_records"), 1)
            self.assertEqual(count("nccl_records"), 0)

    def test_one_that_is_not_kept_lasts_and_keeps_its_communicator(self):
        dunnage.Pool.default(0).attach(Communicator())
        with dunnage.Pool.default(0) as pool, pool.empty(MIB):
            self.assertEqual((count("communicators"), count("nccl_records")), (1, 1))
        self.assertEqual((count("communicators"), count("nccl_records")), (0, 0))

    def test_closing_after_the_communicator_does_not_call_it(self):
        comm = Communicator()
        with dunnage.Pool(0) as pool, pool.attach(comm), pool.empty(MIB):
            comm.destroy()
        with self.assertRaisesRegex(ValueError, "destroyed"):
            dunnage.Pool(0).attach(comm)

    def test_a_wrong_object_is_refused(self):
        for wrong in None, "world", True:
            with self.assertRaisesRegex(TypeError, "not an NCCL communicator"):
                dunnage.Pool(0).attach(wrong)


class Process(Case):
    def run_python(self, code, *arguments):
        done = subprocess.run(
            [sys.executable, "-c", code, *arguments], capture_output=True, text=True
        )
        self.assertEqual((done.returncode, done.stderr), (0, ""))

    def test_c_code_that_comes_later_shares_the_runtime(self):
        self.assertEqual(
            c.CDLL("libdunnage.so.0").dunnage_default_pool(
                0, c.byref(pool := c.c_void_p())
            ),
            0,
        )
        self.assertEqual(dunnage.Pool.default(0).handle, pool.value)

    def test_c_code_that_came_first_with_its_own_copy_shares_it_too(self):
        with tempfile.TemporaryDirectory() as folder:
            other = Path(folder, "libdunnage.so.0")
            other.write_bytes(
                Path(dunnage._library._PREFIX, "lib", other.name).read_bytes()
            )
            code = "import ctypes as c, sys; c.CDLL(sys.argv[1]).dunnage_pool_create(0, None, c.byref(c.c_void_p()))\n"
            self.run_python(
                code + "import dunnage; assert len(dunnage.snapshot()['pools']) == 1",
                other,
            )

    def test_no_framework_is_imported_and_objects_may_be_left_at_exit(self):
        self.run_python(
            "import dunnage, sys; assert not {'cupy', 'torch', 'numpy', 'cuda'} & sys.modules.keys()\n"
            "pool = dunnage.Pool(0); view = pool.empty(8).__dlpack__()"
        )
