"""llama.cpp's server on loopback, with the settings that were fastest.

Usage: llama_server.py GGUF PORT SLOTS SLOT_TOKENS
"""

import os
import signal
import sys
from pathlib import Path

import xllamacpp

SLOTS, SLOT_TOKENS = map(int, sys.argv[3:5])

params = xllamacpp.CommonParams()
params.model.path = sys.argv[1]
if (tower := Path(sys.argv[1]).with_name("mmproj.gguf")).exists():
    params.mmproj.path = str(tower)
params.hostnames, params.port = ["127.0.0.1"], int(sys.argv[2])
params.cpuparams.n_threads = params.cpuparams_batch.n_threads = len(os.sched_getaffinity(0))
params.n_parallel, params.n_ctx, params.n_ubatch = SLOTS, SLOTS * SLOT_TOKENS, 256
params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_ENABLED
params.cache_ram_mib = 0
server = xllamacpp.Server(params)
signal.pause()
