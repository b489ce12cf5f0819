// The module that every shard loads. quantized.cu is apart.
#include "activations.cu"
#include "attention.cu"
#include "layers.cu"
#include "probe.cu"
#include "sample.cu"
#include "tables.cu"
