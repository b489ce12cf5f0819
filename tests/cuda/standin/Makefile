# Run by ./build, which sets OUT and WHEELS.
KERNELS := $(abspath ../../../shard-server/cuda/kernels)
NVIDIA := -isystem $(WHEELS)/nvidia/cu13/include -isystem $(WHEELS)/nvidia/cu13/include/cccl \
	-isystem $(WHEELS)/nvidia/nccl/include
CXXFLAGS := -std=c++20 -O2 -g1 -mavx2 -mfma -mf16c -fPIC -fno-strict-aliasing -fcf-protection=none -Wall -Werror
TWIN := -x c++ -I$(CURDIR) -I$(KERNELS) '-DCPU_TWIN="twin.h"' -Wno-unknown-pragmas -Wno-maybe-uninitialized \
	-Wno-sign-compare -fvisibility-inlines-hidden -fno-math-errno -fsanitize=alignment -fno-sanitize-recover=all
LINK := -L$(OUT) -Wl,--no-as-needed -lstandin -Wl,-rpath,$(OUT)
PARTS := cublas cublas_lt gemm devices fibers memory modules nccl nvml report streams

# Not libcuda.so.1: NVRTC opens that name itself, and expects a real driver.
NAMES := $(addprefix $(OUT)/,libcuda.so libcublas.so.12 libcublas.so.13 libnccl.so.2 libnvidia-ml.so.1)

all: $(NAMES) $(OUT)/kernels-bf16.so $(OUT)/kernels-f16.so

$(OUT)/%.o: %.cpp standin.h fibers.h gemm.h Makefile requirements.txt
	$(CXX) $(CXXFLAGS) -ftree-vectorize -fvect-cost-model=dynamic -fno-semantic-interposition $(NVIDIA) -c $< -o $@

$(OUT)/libstandin.so: $(PARTS:%=$(OUT)/%.o)
	$(CXX) -shared -pthread -Wl,-soname,libstandin.so,-z,nodelete,-z,defs,-Bsymbolic-functions $^ -o $@

$(NAMES): | $(OUT)/libstandin.so
	ln -sf libstandin.so $@

$(OUT)/kernels-%.so: $(wildcard $(KERNELS)/*) twin.h fibers.h Makefile | $(OUT)/libstandin.so
	$(CXX) $(CXXFLAGS) $(TWIN) -DHALF_IS_BF16=$(if $(filter bf16,$*),1,0) \
		$(addprefix $(KERNELS)/,all.cu attention.cu delta_net.cu experts.cu images.cu quantized.cu) \
		-shared $(LINK) -o $@

# Kernels of a test's own, anywhere: NAME.cu gives NAME.so.
%.so: %.cu | $(OUT)/libstandin.so
	$(CXX) $(CXXFLAGS) $(TWIN) -DHALF_IS_BF16=1 $< -shared $(LINK) -o $@

# A driver with a mistake planted in front of it.
$(OUT)/planted-%/libcuda.so: ../planted/%.cpp | $(OUT)/libstandin.so
	mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) $(NVIDIA) $< -shared $(LINK) -o $@

$(OUT)/layouts: ../layouts.cpp $(KERNELS)/primitives.cuh twin.h fibers.h | $(OUT)/libstandin.so
	$(CXX) $(CXXFLAGS) -O0 $(NVIDIA) -isystem $(WHEELS)/cutlass_library/source/include $(TWIN) -DHALF_IS_BF16=0 $< \
		-fno-sanitize=all $(LINK) -o $@
