// The module that every shard loads. attention.cu, delta_net.cu, experts.cu, images.cu and quantized.cu are apart.
#include "activations.cu"
#include "layers.cu"
#include "probe.cu"
#include "products.cu"
#include "sample.cu"
#include "sums.cu"
#include "tables.cu"
