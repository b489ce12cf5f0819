"""OpenVINO GenAI's continuous batching behind a greedy, streaming /v1/completions on loopback.

Usage: openvino_server.py GGUF PORT TOKENIZER_JSON
"""

import asyncio
import itertools
import os
import queue
import sys
import threading
from dataclasses import dataclass, field
from json import dumps

# Importing openvino sends usage statistics, unless this package seems to be missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import numpy as np
import openvino
import openvino_genai as genai
from aiohttp import web
from tokenizers import Tokenizer


@dataclass(eq=False)
class Job:
    prompt: list[int]
    limit: int
    tokens: asyncio.Queue[int | None] = field(default_factory=asyncio.Queue)
    abandoned: bool = False


tokenizer = Tokenizer.from_file(sys.argv[3])
scheduler = genai.SchedulerConfig()
scheduler.cache_size, scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 1, 256, True
threads = {"INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0))}
pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU", threads)
inbox: queue.Queue[Job] = queue.Queue()
loop = asyncio.new_event_loop()


def run_engine() -> None:
    running: dict[Job, genai.GenerationHandle] = {}
    ids = itertools.count()
    while True:
        while not running or not inbox.empty():
            job = inbox.get()
            config = genai.GenerationConfig(max_new_tokens=job.limit, ignore_eos=True)
            prompt = openvino.Tensor(np.array([job.prompt], dtype=np.int64))
            running[job] = pipeline.add_request(next(ids), prompt, config)
        pipeline.step()
        for job, handle in list(running.items()):
            while handle.can_read():
                for output in handle.read().values():
                    for token in output.generated_ids:
                        loop.call_soon_threadsafe(job.tokens.put_nowait, token)
            if job.abandoned:
                handle.cancel()
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                loop.call_soon_threadsafe(job.tokens.put_nowait, None)
                del running[job]


async def complete(request: web.Request) -> web.StreamResponse:
    body = await request.json()
    job = Job(tokenizer.encode(body["prompt"]).ids, body["max_tokens"])
    inbox.put(job)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send(data: str) -> None:
        await response.write(f"data: {data}\n\n".encode())

    count = 0
    try:
        while (token := await job.tokens.get()) is not None:
            count += 1
            text = tokenizer.decode([token], skip_special_tokens=False)
            await send(dumps({"choices": [{"text": text, "token_ids": [token]}]}))
        await send(dumps({"choices": [], "usage": {"prompt_tokens": len(job.prompt), "completion_tokens": count}}))
        await send("[DONE]")
    except ConnectionError:
        pass
    finally:
        job.abandoned = True
    return response


async def health(_: web.Request) -> web.Response:
    return web.Response()


threading.Thread(target=run_engine, daemon=True).start()
app = web.Application()
app.add_routes([web.post("/v1/completions", complete), web.get("/health", health)])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]), loop=loop, shutdown_timeout=0.1)
