// The module that every shard loads. quantized.cu is apart.
#include "attention.cu"
#include "dense.cu"
#include "layers.cu"
#include "probe.cu"
#include "sample.cu"
#include "tables.cu"
