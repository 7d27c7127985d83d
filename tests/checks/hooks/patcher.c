/* UCX looks the driver's functions up in order to patch their code, and so must not be given the hooks'.
 * With -DLIBRARY this is a library that looks them up as UCX's libucm does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

const char *file_of(void *handle, const char *name);

#ifdef LIBRARY
const char *file_of(void *handle, const char *name) {
    Dl_info library;
    return dladdr(dlsym(handle, name), &library) ? library.dli_fname : "nowhere";
}
#else
int main(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL);
    const char *files[] = {file_of(RTLD_DEFAULT, "cuMemAlloc_v2"), file_of(RTLD_DEFAULT, "cuMemUnmap"), file_of(driver, "cuMemFree_v2")};
    for (int i = 0; i < 3; i++)
        if (!strstr(files[i], "libcuda.so")) return fprintf(stderr, "function %d is in %s\n", i, files[i]), 1;
    return 0;
}
#endif
