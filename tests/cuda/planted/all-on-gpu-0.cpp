// Makes every rank open GPU 0, whichever it was given.
#include <cuda.h>
#include <dlfcn.h>

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
    return reinterpret_cast<decltype(&cuDevicePrimaryCtxRetain)>(dlsym(RTLD_NEXT, __func__))(context, 0);
}
