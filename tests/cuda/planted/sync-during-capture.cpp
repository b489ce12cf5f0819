// Makes the program seem to wait for a stream while it records a graph.
#include <cuda.h>
#include <dlfcn.h>

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    cuStreamSynchronize(stream);
    return reinterpret_cast<decltype(&cuStreamEndCapture)>(dlsym(RTLD_NEXT, __func__))(stream, graph);
}
