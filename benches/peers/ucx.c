/* UCX's registration cache and memory-type cache, for benches/lookup/ucx.rs.
 *
 * A lookup takes so little time that the loops are here, where they call UCX directly. Functions that return
 * a string give NULL on success and otherwise the reason. */
#include <ucs/memory/memtype_cache.h>
#include <ucs/memory/rcache.h>
#include <uct/api/version.h>

static ucs_status_t on_register(void *count, ucs_rcache_t *cache, void *arg, ucs_rcache_region_t *region,
                                uint16_t flags) {
    ++*(size_t *)count;
    return UCS_OK;
}

static void on_deregister(void *count, ucs_rcache_t *cache, ucs_rcache_region_t *region) {}

static void on_merge(void *count, ucs_rcache_t *cache, void *arg, ucs_rcache_region_t *region) {}

static void on_dump(void *count, ucs_rcache_t *cache, ucs_rcache_region_t *region, char *text, size_t max) {
    if (max > 0) text[0] = '\0';
}

const char *peer_version(void) { return UCT_VERNO_STRING; }

/* Makes a cache that counts its registrations in `*count`. It has no memory hooks and no region limit. */
const char *peer_create(size_t *count, ucs_rcache_t **out) {
    static const ucs_rcache_ops_t ops = {
        .mem_reg = on_register, .mem_dereg = on_deregister, .merge = on_merge, .dump_region = on_dump};
    ucs_rcache_params_t params;
    ucs_rcache_set_default_params(&params);
    params.region_struct_size = sizeof(ucs_rcache_region_t);
    params.ucm_events = 0;
    params.ops = &ops;
    params.context = count;
    params.flags = UCS_RCACHE_FLAG_NO_PFN_CHECK;
    ucs_status_t status = ucs_rcache_create(&params, "bench", NULL, out);
    return status == UCS_OK ? NULL : ucs_status_string(status);
}

void peer_destroy(ucs_rcache_t *cache) { ucs_rcache_destroy(cache); }

const char *peer_acquire_release(ucs_rcache_t *cache, void *const *addresses, size_t count, size_t bytes) {
    for (size_t i = 0; i < count; i++) {
        ucs_rcache_region_t *region;
        ucs_status_t status = ucs_rcache_get(cache, addresses[i], bytes, UCS_RCACHE_MIN_ALIGNMENT,
                                             PROT_READ | PROT_WRITE, NULL, &region);
        if (status != UCS_OK) return ucs_status_string(status);
        ucs_rcache_region_put(cache, region);
    }
    return NULL;
}

void peer_memtype_add(void *base, size_t bytes) {
    /* The first lookup makes the cache; until then an update does nothing. */
    ucs_memory_info_t info;
    ucs_memtype_cache_lookup(base, bytes, &info);
    ucs_memtype_cache_update(base, bytes, UCS_MEMORY_TYPE_CUDA, UCS_SYS_DEVICE_ID_UNKNOWN,
                             UCS_MEM_FLAG_REGISTRABLE);
}

void peer_memtype_remove(void *base, size_t bytes) { ucs_memtype_cache_remove(base, bytes); }

size_t peer_memtype_regions(void) {
    return ucs_memtype_cache_global_instance ? ucs_memtype_cache_global_instance->pgtable.num_regions : 0;
}

const char *peer_classify(void *const *addresses, size_t count) {
    for (size_t i = 0; i < count; i++) {
        ucs_memory_info_t info;
        ucs_status_t status = ucs_memtype_cache_lookup(addresses[i], 1, &info);
        if (status != UCS_OK) return ucs_status_string(status);
        if (info.type != UCS_MEMORY_TYPE_CUDA) return "the memory-type cache gave the wrong type";
    }
    return NULL;
}
