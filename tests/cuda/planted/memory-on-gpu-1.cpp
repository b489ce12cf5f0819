// Makes the program seem to allocate a buffer now and then while another GPU's context is current.
#include <cuda.h>
#include <dlfcn.h>

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
    static int count = 0;
    CUcontext own, other;
    cuCtxGetCurrent(&own);
    cuDevicePrimaryCtxRetain(&other, 1);
    cuCtxSetCurrent(++count % 10 == 0 ? other : own);
    CUresult result = reinterpret_cast<decltype(&cuMemAlloc_v2)>(dlsym(RTLD_NEXT, __func__))(address, bytes);
    cuCtxSetCurrent(own);
    return result;
}
