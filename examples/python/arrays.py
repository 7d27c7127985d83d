"""Arrays from a pool, its statistics and its limit. It needs no framework, so it also runs on the stand-ins."""

import ctypes

import dunnage


def main() -> None:
    with dunnage.Pool(0, limit="64M") as pool:
        for step in range(20):
            sent, received = (
                (ctypes.c_float * 4)(*range(step, step + 4)),
                (ctypes.c_float * 4)(),
            )
            # With a GPU, compute on it through cupy.from_dlpack(field) or torch.from_dlpack(field).
            with pool.empty((1024, 1024), "float32", label="field") as field:
                dunnage.raw.copy(field.ptr, sent, ctypes.sizeof(sent))
                dunnage.raw.copy(received, field.ptr, ctypes.sizeof(received))
            assert received[:] == sent[:]
        stats = pool.stats()
        print(f"{stats.allocations} arrays took {stats.chunks_created} chunk(s)")

        try:
            pool.empty(1 << 30, "uint8")
        except MemoryError as error:
            print(error)


if __name__ == "__main__":
    main()
