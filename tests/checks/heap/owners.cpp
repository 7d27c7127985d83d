// The C++ heap and its buffers, in a group of one.
#include <dunnage.hpp>

#include "check.h"

int main() {
    use_device(0);
    dunnage::pool pool(0);
    dunnage_group *group;
    OK(dunnage_group_create(pool.get(), 0, 1, gather_alone, nullptr, &group));
    {
        dunnage::buffer<double> kept;
        {
            dunnage::heap heap(group);
            heap.reserve(4 * MIB);
            dunnage::buffer<char> first(heap, 100);
            kept = dunnage::buffer<double>(heap, 1000);
            CHECK(heap.peer(kept.data() + 1, 0) == kept.data() + 1);
            CHECK(heap.stats().live_bytes == 256 + 8192 && heap.stats().reserved_bytes == 4 * MIB);
            first.free_on(nullptr);
            heap.trim();
            CHECK(heap.stats().live_buffers == 1 && heap.stats().waiting_bytes == 0);
            CHECK(heap.routes().why_not_direct[0] == 0 && strstr(heap.routes().why_not_put, "no rank named"));
            try {
                dunnage::buffer<char> huge(heap, 100000 * MIB);
                CHECK(0);
            } catch (const std::bad_alloc &) {
            }
        }
        OK(cuMemsetD8((CUdeviceptr)kept.data(), 0, kept.bytes()));
        OK(dunnage_group_destroy(group));
    }
    CHECK(pool.stats().reserved_bytes == 0);
}
