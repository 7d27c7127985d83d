/* A dunnage heap as NVSHMEM's symmetric memory too. It is compiled with your NVSHMEM, 3.3 or later, so libdunnage links
 * to none. NVSHMEM must be initialised, with the heap's ranks as its PEs, until the heap is detached. */

#ifndef DUNNAGE_NVSHMEM_H
#define DUNNAGE_NVSHMEM_H

#include <dunnage.h>
#include <nvshmem_host.h>

/* The three `dunnage_detail_` functions are not part of the interface. */
static inline int dunnage_detail_nvshmem_register(void *user, void *base, size_t bytes, void **handle) {
    (void)user;
    *handle = nvshmemx_buffer_register_symmetric(base, bytes, 0);
    return *handle == NULL;
}

static inline void dunnage_detail_nvshmem_deregister(void *user, void *base, size_t bytes, void *handle) {
    (void)user, (void)base;
    nvshmemx_buffer_unregister_symmetric(handle, bytes);
}

/* NVSHMEM destroys its own heap when a registration fails, so none is tried that is known to. */
static inline const char *dunnage_detail_nvshmem_refusal(void *user, const dunnage_pointer_info *chunk) {
    (void)user, (void)chunk;
    return "nvshmem_malloc gave no VMM memory, so NVSHMEM takes no other. Unset NVSHMEM_DISABLE_CUDA_VMM, and leave room "
           "in its heap.";
}

/* Collective. Registers all of a heap's chunks with NVSHMEM, present and future. Call it before allocating: chunks become
 * multiples of NVSHMEM_CUMEM_GRANULARITY, 512 MiB by default, and get NVSHMEM's handle type. */
static inline dunnage_status dunnage_nvshmem_attach(dunnage_heap *heap) {
    dunnage_registrar_ops ops = DUNNAGE_INIT(dunnage_registrar_ops);
    /* NVSHMEM has no query for either, but its own memory shows both. Its granularity is a power of two. */
    dunnage_pointer_info own = DUNNAGE_INIT(dunnage_pointer_info);
    void *probe = nvshmem_malloc(1);
    if (probe == NULL || dunnage_classify(probe, &own) != DUNNAGE_OK || own.kind != DUNNAGE_MEMORY_VMM) {
        ops.refusal = dunnage_detail_nvshmem_refusal;
        own.bytes = own.handle_types = 0;
    }
    nvshmem_free(probe);
    ops.name = "NVSHMEM";
    ops.register_region = dunnage_detail_nvshmem_register;
    ops.deregister_region = dunnage_detail_nvshmem_deregister;
    return dunnage_heap_add_registrar(heap, &ops, NULL, own.bytes & (~own.bytes + 1),
                                      own.handle_types & DUNNAGE_HANDLE_TYPE_FABRIC ? DUNNAGE_HANDLE_TYPE_FABRIC
                                                                                    : own.handle_types);
}

/* Collective. Undoes that, after the work of all ranks. Buffers stay as they are. It comes before the heap's end. */
static inline dunnage_status dunnage_nvshmem_detach(dunnage_heap *heap) {
    return dunnage_heap_remove_registrar(heap, "NVSHMEM");
}

/* The symmetric address that NVSHMEM's calls take for `ptr`, which is any address in one of the heap's buffers. It takes
 * no lock. */
static inline dunnage_status dunnage_nvshmem_address(dunnage_heap *heap, const void *ptr, void **out) {
    size_t offset;
    dunnage_status status = dunnage_heap_registration(heap, ptr, "NVSHMEM", out, &offset);
    if (status == DUNNAGE_OK) *out = (char *)*out + offset;
    return status;
}

#endif /* DUNNAGE_NVSHMEM_H */
