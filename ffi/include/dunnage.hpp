// dunnage for C++11 and later: owning types over dunnage.h, and a memory resource for RMM and cuda::mr.
//
// Failures throw dunnage::error, or dunnage::out_of_memory, which is a std::bad_alloc. Destructors never throw: what
// they cannot release stays. For anything not wrapped here, pass get() to the C function inside dunnage::check.
#ifndef DUNNAGE_HPP
#define DUNNAGE_HPP

#include <cstddef>
#include <limits>
#include <memory>
#include <new>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "dunnage.h"

// cuda::mr is optional, and experimental before CCCL 3.1. DUNNAGE_NO_CUDA_MR leaves it out.
#if !defined(DUNNAGE_NO_CUDA_MR) && __cplusplus >= 201703L
#if __has_include(<cuda/memory_resource>)
#include <cuda/std/version>
#if CCCL_VERSION >= 3001000 || defined(LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)
#include <cuda/memory_resource>
#define DUNNAGE_HAS_CUDA_MR 1
#endif
#endif
#endif

namespace dunnage {

class error : public std::runtime_error {
public:
    error(dunnage_status status, const char *message) : std::runtime_error(message), status_(status) {}
    dunnage_status status() const noexcept { return status_; }

private:
    dunnage_status status_;
};

// The device is full, or the pool is at its limit.
class out_of_memory : public std::bad_alloc {
public:
    explicit out_of_memory(const error &cause) noexcept : cause_(cause) {}
    dunnage_status status() const noexcept { return cause_.status(); }
    const char *what() const noexcept override { return cause_.what(); }

private:
    error cause_;
};

inline void check(dunnage_status status) {
    if (status == DUNNAGE_OK) return;
    error cause(status, dunnage_last_error());
    if (status == DUNNAGE_ERROR_OUT_OF_MEMORY || status == DUNNAGE_ERROR_LIMIT_REACHED) throw out_of_memory(cause);
    throw cause;
}

// Copies are the same registrar. The last of them and of its leases closes it.
class registrar {
public:
    // Takes over a handle from the C API.
    explicit registrar(dunnage_registrar *raw) : raw_(raw, dunnage_registrar_close) {}

    // Close it before the communicator is destroyed. With the option `shared`, other libraries can have it too.
    static registrar nccl(void *comm, const dunnage_nccl_options *options = nullptr) {
        dunnage_registrar *raw;
        check(dunnage_registrar_nccl(comm, options, &raw));
        return registrar(raw);
    }

    static registrar gdrcopy(const dunnage_gdrcopy_options *options = nullptr) {
        dunnage_registrar *raw;
        check(dunnage_registrar_gdrcopy(options, &raw));
        return registrar(raw);
    }

    static registrar custom(const dunnage_registrar_ops &ops, void *user) {
        dunnage_registrar *raw;
        check(dunnage_registrar_custom(&ops, user, &raw));
        return registrar(raw);
    }

    dunnage_registrar *get() const noexcept { return raw_.get(); }

    // Closes it now, for all copies.
    void close() { check(dunnage_registrar_close(get())); }

    // The communicator's lock, for std::lock_guard.
    void lock() { check(dunnage_nccl_lock(get())); }
    void unlock() noexcept { dunnage_nccl_unlock(get()); }

    dunnage_registrar_stats stats() const {
        auto stats = DUNNAGE_INIT(dunnage_registrar_stats);
        check(dunnage_registrar_get_stats(get(), &stats));
        return stats;
    }

private:
    std::shared_ptr<dunnage_registrar> raw_;
};

// A hold on a registration. It must end before the pool of its memory does.
class lease {
public:
    lease(registrar with, const void *ptr, std::size_t bytes) : registrar_(std::move(with)) {
        check(dunnage_acquire(registrar_.get(), ptr, bytes, &raw_));
    }
    lease(lease &&other) noexcept : registrar_(std::move(other.registrar_)), raw_(other.raw_) {}
    lease &operator=(lease other) noexcept {
        std::swap(registrar_, other.registrar_);
        std::swap(raw_, other.raw_);
        return *this;
    }
    ~lease() {
        if (registrar_.get()) dunnage_release(&raw_);
    }

    void *handle() const noexcept { return raw_.handle; }
    void *base() const noexcept { return raw_.base; }
    std::size_t bytes() const noexcept { return raw_.bytes; }

private:
    registrar registrar_;
    dunnage_lease raw_;
};

// Copies are the same pool. The last of them, its buffers, bound streams and memory resources destroys it.
class pool {
public:
    explicit pool(int device, const dunnage_pool_options *options = nullptr) {
        dunnage_pool *raw;
        check(dunnage_pool_create(device, options, &raw));
        raw_.reset(raw, dunnage_pool_destroy);
    }

    // A pool that someone else destroys.
    static pool borrow(dunnage_pool *raw) {
        return pool(std::shared_ptr<dunnage_pool>(std::shared_ptr<void>(), raw));
    }

    // The pool that PyTorch and CuPy allocate from.
    static pool default_for(int device) {
        dunnage_pool *raw;
        check(dunnage_default_pool(device, &raw));
        return borrow(raw);
    }

    dunnage_pool *get() const noexcept { return raw_.get(); }

    void attach(const registrar &with) const { check(dunnage_pool_attach(get(), with.get())); }
    void detach(const registrar &from) const { check(dunnage_pool_detach(get(), from.get())); }
    void reserve(std::size_t bytes) const { check(dunnage_pool_reserve(get(), bytes)); }
    void trim(std::size_t keep_bytes = 0) const { check(dunnage_pool_trim(get(), keep_bytes)); }

    // Lets go of it now, for all copies. Its buffers go on working, and it goes with the last of them.
    void give_up() { check(dunnage_pool_give_up(get())); }

    dunnage_pool_stats stats() const {
        auto stats = DUNNAGE_INIT(dunnage_pool_stats);
        check(dunnage_pool_get_stats(get(), &stats));
        return stats;
    }

    dunnage_pool_info info() const {
        auto info = DUNNAGE_INIT(dunnage_pool_info);
        check(dunnage_pool_get_info(get(), &info));
        return info;
    }

private:
    explicit pool(std::shared_ptr<dunnage_pool> raw) : raw_(std::move(raw)) {}

    std::shared_ptr<dunnage_pool> raw_;
};

// A cudaStream_t that outlives this, its copies and its buffers.
class bound_stream {
public:
    bound_stream(const pool &to, void *stream) {
        dunnage_bound_stream *raw;
        check(dunnage_stream_bind(to.get(), stream, &raw));
        // The deleter keeps the pool alive.
        raw_.reset(raw, [to](dunnage_bound_stream *bound) { dunnage_stream_unbind(bound); });
    }

    dunnage_bound_stream *get() const noexcept { return raw_.get(); }

private:
    std::shared_ptr<dunnage_bound_stream> raw_;
};

// Memory in which each buffer has the same chunk and offset on all ranks of a group. Copies are the same heap. The last of
// them and of its buffers destroys it. All but the lookups and stats() is collective.
class heap {
public:
    explicit heap(dunnage_group *group, const dunnage_heap_options *options = nullptr) {
        dunnage_heap *raw;
        check(dunnage_heap_create(group, options, &raw));
        raw_.reset(raw, dunnage_heap_destroy);
    }

    dunnage_heap *get() const noexcept { return raw_.get(); }

    void reserve(std::size_t bytes) const { check(dunnage_heap_reserve(get(), bytes)); }
    void trim(std::size_t keep_bytes = 0) const { check(dunnage_heap_trim(get(), keep_bytes)); }

    // A rank that is in none of the communicators passes no registrar. Remove the windows before the registrar goes.
    void add_window(const registrar &on = registrar(nullptr)) const {
        check(dunnage_heap_add_window(get(), on.get()));
    }
    void remove_window(const registrar &on = registrar(nullptr)) const {
        check(dunnage_heap_remove_window(get(), on.get()));
    }

    dunnage_routes routes(const registrar &on = registrar(nullptr)) const {
        auto routes = DUNNAGE_INIT(dunnage_routes);
        check(dunnage_heap_get_routes(get(), on.get(), &routes));
        return routes;
    }

    // The ncclWindow_t that holds `ptr`, and the offset in it.
    std::pair<void *, std::size_t> window(const void *ptr, const registrar &on) const {
        std::pair<void *, std::size_t> found;
        check(dunnage_heap_window(get(), ptr, on.get(), &found.first, &found.second));
        return found;
    }

    template <class T> T *peer(T *ptr, int rank) const {
        void *there;
        check(dunnage_heap_peer(get(), ptr, rank, &there));
        return static_cast<T *>(there);
    }

    dunnage_heap_stats stats() const {
        auto stats = DUNNAGE_INIT(dunnage_heap_stats);
        check(dunnage_heap_get_stats(get(), &stats));
        return stats;
    }

private:
    std::shared_ptr<dunnage_heap> raw_;
};

// Uninitialised elements on the GPU. One from a bound stream is freed in that stream's order. Destroying any other is
// blocking, as cudaFree is: use free_on to avoid that.
template <class T> class buffer {
    static_assert(std::is_trivially_copyable<T>::value && alignof(T) <= 256, "a buffer holds plain data");

public:
    buffer() noexcept = default;

    buffer(const pool &from, std::size_t size) : owner_(std::make_shared<pool>(from)), size_(size) {
        check(dunnage_alloc(from.get(), bytes_of(size), &data_));
    }

    buffer(const pool &from, std::size_t size, void *stream) : owner_(std::make_shared<pool>(from)), size_(size) {
        check(dunnage_alloc_async(from.get(), bytes_of(size), stream, &data_));
    }

    buffer(const bound_stream &on, std::size_t size)
        : owner_(std::make_shared<bound_stream>(on)), bound_(on.get()), size_(size) {
        check(dunnage_stream_alloc(bound_, bytes_of(size), &data_));
    }

    // Collective. Its size is what this rank asks for, and it has room for what any rank does.
    buffer(const heap &from, std::size_t size) : owner_(std::make_shared<heap>(from)), size_(size) {
        // An overflow is passed on as the largest size, so that all ranks hear of it.
        std::size_t most = std::numeric_limits<std::size_t>::max();
        check(dunnage_heap_alloc(from.get(), size > most / sizeof(T) ? most : size * sizeof(T), &data_));
    }

    buffer(buffer &&other) noexcept { swap(other); }
    buffer &operator=(buffer other) noexcept {
        swap(other);
        return *this;
    }
    ~buffer() {
        if (data_) bound_ ? dunnage_stream_free(bound_, data_) : dunnage_free(data_);
    }

    T *data() const noexcept { return static_cast<T *>(data_); }
    std::size_t size() const noexcept { return size_; }
    std::size_t bytes() const noexcept { return size_ * sizeof(T); }

    // Frees it after the work queued on `stream` so far, and leaves it empty.
    void free_on(void *stream) {
        check(dunnage_free_async(data_, stream));
        forget();
    }

    // Frees it without waiting, once you know that its work has finished, and leaves it empty.
    void free_finished() {
        check(dunnage_free_finished(data_));
        forget();
    }

    void swap(buffer &other) noexcept {
        std::swap(owner_, other.owner_);
        std::swap(bound_, other.bound_);
        std::swap(data_, other.data_);
        std::swap(size_, other.size_);
    }

private:
    void forget() noexcept {
        data_ = nullptr;
        *this = buffer();
    }

    static std::size_t bytes_of(std::size_t size) {
        if (size > std::numeric_limits<std::size_t>::max() / sizeof(T)) throw std::bad_array_new_length();
        return size * sizeof(T);
    }

    std::shared_ptr<void> owner_;
    dunnage_bound_stream *bound_ = nullptr;
    void *data_ = nullptr;
    std::size_t size_ = 0;
};

// One rank's part of memory that a group allocated. Making, resizing and reallocating it are collective. Destroying it
// is local and blocking.
class workspace {
public:
    workspace(dunnage_group *group, std::size_t bytes, const dunnage_workspace_options *options = nullptr) {
        dunnage_workspace *raw;
        check(dunnage_workspace_alloc(group, bytes, options, nullptr, &raw));
        raw_.reset(raw);
    }

    // Takes over the workspace that starts at `ptr`, which release() or the C API gave.
    explicit workspace(const void *ptr) {
        dunnage_workspace *raw;
        check(dunnage_workspace_find(ptr, &raw));
        raw_.reset(raw);
    }

    // Gives its address in its place. One that has no capacity is freed, and gives null.
    void *release() {
        void *ptr = data();
        ptr ? void(raw_.release()) : raw_.reset();
        return ptr;
    }

    dunnage_workspace *get() const noexcept { return raw_.get(); }
    void *data() const { return info().ptr; }

    void resize(std::size_t bytes) { check(dunnage_workspace_resize(get(), bytes, nullptr)); }
    // Frees the old memory first, and can shrink. If the new cannot be had, it throws and is left empty.
    void reallocate(std::size_t bytes) { check(dunnage_workspace_reallocate(get(), bytes, nullptr)); }

    dunnage_workspace_info info() const {
        auto info = DUNNAGE_INIT(dunnage_workspace_info);
        check(dunnage_workspace_get_info(get(), &info));
        return info;
    }

private:
    struct deleter {
        void operator()(dunnage_workspace *raw) const noexcept { dunnage_workspace_free(raw); }
    };

    std::unique_ptr<dunnage_workspace, deleter> raw_;
};

// A pool as a cuda::mr resource, which RMM's containers take. A Stream is anything whose get() is a cudaStream_t.
class memory_resource {
public:
    explicit memory_resource(pool from) noexcept : pool_(std::move(from)) {}
    // Written out, as nvcc warns when CCCL reaches an implicit one from code that is also for the device.
    memory_resource(const memory_resource &other) noexcept : pool_(other.pool_) {}
    memory_resource &operator=(const memory_resource &) = default;

    template <class Stream, class = decltype(std::declval<Stream>().get())>
    void *allocate(Stream stream, std::size_t bytes, std::size_t alignment = 256) {
        void *ptr;
        auto options = aligned(alignment);
        check(dunnage_alloc_async_with(pool_.get(), bytes, stream.get(), &options, &ptr));
        return ptr;
    }

    template <class Stream, class = decltype(std::declval<Stream>().get())>
    void deallocate(Stream stream, void *ptr, std::size_t, std::size_t = 256) noexcept {
        dunnage_pool_free_async(pool_.get(), ptr, stream.get());
    }

    void *allocate_sync(std::size_t bytes, std::size_t alignment = 256) {
        void *ptr;
        auto options = aligned(alignment);
        check(dunnage_alloc_with(pool_.get(), bytes, &options, &ptr));
        return ptr;
    }

    void deallocate_sync(void *ptr, std::size_t, std::size_t = 256) noexcept { dunnage_free(ptr); }

    // The same four under their names before CCCL 3.1.
    template <class Stream> void *allocate_async(std::size_t bytes, std::size_t alignment, Stream stream) {
        return allocate(stream, bytes, alignment);
    }
    template <class Stream> void deallocate_async(void *ptr, std::size_t bytes, std::size_t, Stream stream) noexcept {
        deallocate(stream, ptr, bytes);
    }
    void *allocate(std::size_t bytes, std::size_t alignment = 256) { return allocate_sync(bytes, alignment); }
    void deallocate(void *ptr, std::size_t bytes, std::size_t = 256) noexcept { deallocate_sync(ptr, bytes); }

    bool operator==(const memory_resource &other) const noexcept { return pool_.get() == other.pool_.get(); }
    bool operator!=(const memory_resource &other) const noexcept { return !(*this == other); }

#ifdef DUNNAGE_HAS_CUDA_MR
    friend constexpr void get_property(const memory_resource &, ::cuda::mr::device_accessible) noexcept {}
#endif

private:
    static dunnage_alloc_options aligned(std::size_t alignment) {
        auto options = DUNNAGE_INIT(dunnage_alloc_options);
        options.alignment = alignment;
        return options;
    }

    pool pool_;
};

} // namespace dunnage

#endif
