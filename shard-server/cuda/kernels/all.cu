// The one module that a shard loads.
#include "attention.cu"
#include "layers.cu"
#include "probe.cu"
#include "sample.cu"
#include "tables.cu"
