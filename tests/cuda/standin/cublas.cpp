// cuBLAS: the one product that a linear layer needs, with the library's rules for arguments and workspaces.
#include <cublas_v2.h>
#include <immintrin.h>

#include <vector>

#include "standin.h"

using namespace standin;

struct cublasContext {
    Device* device;
    CUstream stream = nullptr;
    bool has_workspace = false;
};

namespace {

constexpr int LANES = 8, COLUMNS_AT_ONCE = 4;

// Column-major, as in cuBLAS.
struct Matrix {
    const void* start;
    cudaDataType type;
    int rows, columns, stride;

    size_t element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
    size_t bytes() const { return (size_t(columns - 1) * stride + rows) * element_bytes(); }

    bool overlaps(const Matrix& other) const {
        uintptr_t mine = uintptr_t(start), theirs = uintptr_t(other.start);
        return mine < theirs + other.bytes() && theirs < mine + bytes();
    }

    CUresult check(const char* name, const Device* device) const {
        if (stride < rows || uintptr_t(start) % element_bytes()) {
            return fault(CUDA_ERROR_INVALID_VALUE, "%s is misaligned, or its stride is below its height", name);
        }
        return check_device_range(name, start, bytes(), device);
    }

    void widen_column(int column, float* out) const {
        auto halves = static_cast<const uint16_t*>(start) + size_t(column) * stride;
        int row = 0;
        if (type == CUDA_R_16BF) {
            for (; row < rows; row++) out[row] = __builtin_bit_cast(float, uint32_t(halves[row]) << 16);
        }
        for (; row + LANES <= rows; row += LANES) {
            _mm256_storeu_ps(out + row, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(halves + row))));
        }
        for (; row < rows; row++) out[row] = _cvtsh_ss(halves[row]);
    }

    void store(int row, int column, float value) const {
        void* target = const_cast<void*>(start);
        size_t at = size_t(column) * stride + row;
        if (type == CUDA_R_32F) static_cast<float*>(target)[at] = value;
        if (type == CUDA_R_16F) static_cast<__half*>(target)[at] = __float2half_rn(value);
        if (type == CUDA_R_16BF) static_cast<__nv_bfloat16*>(target)[at] = __float2bfloat16_rn(value);
    }
};

// C = transpose(A) B.
void multiply(const Matrix& a, const Matrix& b, const Matrix& c) {
    size_t depth = (a.rows + LANES - 1) / LANES * LANES;
    std::vector<float> left(depth), right(depth * (b.columns + COLUMNS_AT_ONCE));
    for (int column = 0; column < b.columns; column++) b.widen_column(column, &right[column * depth]);
    for (int row = 0; row < c.rows; row++) {
        a.widen_column(row, left.data());
        for (int first = 0; first < c.columns; first += COLUMNS_AT_ONCE) {
            __m256 sums[COLUMNS_AT_ONCE] = {};
            for (size_t k = 0; k < depth; k += LANES) {
                for (int i = 0; i < COLUMNS_AT_ONCE; i++) {
                    sums[i] += _mm256_loadu_ps(&left[k]) * _mm256_loadu_ps(&right[(first + i) * depth + k]);
                }
            }
            for (int i = 0; i < COLUMNS_AT_ONCE && first + i < c.columns; i++) {
                __m256 s = sums[i];
                c.store(row, first + i, ((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7])));
            }
        }
    }
}

cublasStatus_t refuse(cublasStatus_t status, const char* cause) {
    fault(CUDA_ERROR_INVALID_VALUE, "cuBLAS: %s", cause);
    return status;
}

}  // namespace

cublasStatus_t cublasGetProperty(libraryPropertyType type, int* value) {
    *value = type == MAJOR_VERSION ? CUBLAS_VER_MAJOR : type == MINOR_VERSION ? CUBLAS_VER_MINOR : CUBLAS_VER_PATCH;
    return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusName(cublasStatus_t status) { return status ? "a cuBLAS error" : "CUBLAS_STATUS_SUCCESS"; }
const char* cublasGetStatusString(cublasStatus_t status) { return cublasGetStatusName(status); }

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
    ENTER();
    if (check_context(__func__) || forbid_in_capture(__func__)) return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = new cublasContext{current_device()};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
    ENTER();
    if (forbid_in_capture(__func__) || synchronize(handle->device)) return CUBLAS_STATUS_EXECUTION_FAILED;
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    // The real one forgets its workspace here too.
    handle->has_workspace = false;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes) {
    if (uintptr_t(workspace) % 256) return refuse(CUBLAS_STATUS_INVALID_VALUE, "the workspace is misaligned");
    if (check_device_range(__func__, workspace, bytes, handle->device)) return CUBLAS_STATUS_INVALID_VALUE;
    handle->has_workspace = true;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t mode) {
    bool known = (mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) == CUBLAS_DEFAULT_MATH;
    return known ? CUBLAS_STATUS_SUCCESS : refuse(CUBLAS_STATUS_INVALID_VALUE, "the stand-in lacks this math mode");
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation, int m,
                            int n, int k, const void* alpha, const void* a_start, cudaDataType a_type, int a_stride,
                            const void* b_start, cudaDataType b_type, int b_stride, const void* beta, void* c_start,
                            cudaDataType c_type, int c_stride, cublasComputeType_t compute,
                            cublasGemmAlgo_t algorithm) {
    ENTER();
    Device* device = handle->device;
    if (a_operation != CUBLAS_OP_T || b_operation != CUBLAS_OP_N || *static_cast<const float*>(alpha) != 1 ||
        *static_cast<const float*>(beta) != 0 || compute != CUBLAS_COMPUTE_32F ||
        (algorithm != CUBLAS_GEMM_DEFAULT && algorithm != CUBLAS_GEMM_DEFAULT_TENSOR_OP)) {
        return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "the stand-in computes only transpose(A) B, in f32");
    }
    bool is_half = a_type == CUDA_R_16F || (a_type == CUDA_R_16BF && device->capability >= 80);
    if (!is_half || b_type != a_type || (c_type != a_type && c_type != CUDA_R_32F)) {
        return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "these types do not go together on this device");
    }
    if (m < 0 || n < 0 || k <= 0) return refuse(CUBLAS_STATUS_INVALID_VALUE, "a size is out of range");
    if (m == 0 || n == 0) return CUBLAS_STATUS_SUCCESS;
    if (device != current_device()) return refuse(CUBLAS_STATUS_EXECUTION_FAILED, "wrong device for this handle");
    if (check_stream(__func__, handle->stream)) return CUBLAS_STATUS_EXECUTION_FAILED;
    if (is_capturing(handle->stream) && !handle->has_workspace) {
        return refuse(CUBLAS_STATUS_EXECUTION_FAILED, "with no workspace set, a captured product allocates");
    }
    Matrix a{a_start, a_type, k, m, a_stride}, b{b_start, b_type, k, n, b_stride}, c{c_start, c_type, m, n, c_stride};
    if (c.overlaps(a) || c.overlaps(b)) return refuse(CUBLAS_STATUS_INVALID_VALUE, "C overlaps an input");
    CUresult queued = enqueue(__func__, handle->stream, [=] {
        TRY(a.check("cublasGemmEx's A", device));
        TRY(b.check("cublasGemmEx's B", device));
        TRY(c.check("cublasGemmEx's C", device));
        multiply(a, b, c);
        return CUDA_SUCCESS;
    });
    return queued ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}
