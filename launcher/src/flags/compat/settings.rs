//! What becomes of each setting of TGI and vLLM that sets nothing here.

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Switch,
    Value,
    /// A value whose keys may also be given one by one, as in `--flag.key value`.
    Json,
    /// Several words.
    List,
    /// Only an environment variable.
    Variable,
}

#[derive(Clone, Copy)]
pub enum Handling {
    /// No value of it could change a reply, or what the server allows.
    Unneeded(&'static str),
    /// An error, unless the value is one of these, which ask for what happens anyway.
    Refused(&'static [&'static str], &'static str),
    /// It names one of vLLM's parsers.
    Parser(&'static Parsers),
}

use Form::{Json, List, Switch, Value, Variable};
use Handling::{Parser, Refused, Unneeded};

use super::parsers::{Parsers, REASONING, TOOL_CALLS};

pub type Setting = (&'static str, Form, Handling);

pub const ON: &[&str] = &["true", "1"];
const PRIVATE_SOCKETS: Handling = Unneeded("shards meet on private sockets, which cannot collide");
const NO_PAUSES: Handling = Unneeded("prompts join running streams in every step, so nothing waits for a batch");
const LOG_LEVEL: Handling = Unneeded("--log-level governs all logs, and none holds a prompt");
const ALWAYS_ON: Handling = Unneeded("it is always on");
const NO_WATERMARK: Handling = Refused(&[], "watermarking is not supported; drop it");
const NO_TUNNEL: Handling = Refused(&[], "there is no built-in tunnel; run ngrok beside the server");
const CHUNKS: Handling = Unneeded("a long prompt is always split over steps, and its reply is the same");
const NO_COMPILER: Handling = Unneeded("no graph is compiled, and on a GPU every batch size is recorded");
const ONE_KERNEL: Handling = Unneeded("there is one attention kernel");
const EXPERTS: Handling = Unneeded("every shard holds a part of every expert, so their load is always even");
const NO_CODE: Handling = Unneeded("no code from a checkpoint ever runs");
const NO_PLUGINS: Handling = Refused(&[], "no Python runs; put such code in a proxy in front of the server");
const PARSER_PLUGIN: Handling = Refused(&[], "no Python runs; drop it if docs/tools.md lists the model's format");
const POOL_SIZE: Handling = Refused(&[], "give the size of the KV pool in tokens, as --max-batch-total-tokens");
const POOLER: Handling = Refused(&[], "pooling is read from the model's modules.json; set it in a copy of the model");
const NO_KV_TRANSFER: Handling =
    Refused(&[], "the KV cache stays on its replica; --routing affinity sends a prefix to the replica that has it");
const CLIENT_CERTIFICATES: &str = "clients' certificates are not checked; use --api-key, or a proxy that checks them";
const CORS: Handling = Refused(&[], "only origins can be set, with --cors-allow-origin");
const HOSTS: &str = "across hosts, run `shardfleet shard` on each, and `shardfleet router`, all with one --redis-url";
const TENSOR_ONLY: Handling = Refused(&["1"], "only tensor parallelism is supported; use --num-shard");
const HF_FILES: &str = "drop it, and serve a model that has config.json, tokenizer.json and safetensors";

/// Each is also read from the environment, under its name in capitals.
pub const TGI: &[Setting] = &[
    ("trust-remote-code", Switch, NO_CODE),
    (
        "tokenizer-config-path",
        Value,
        Refused(&[], "give the folder that holds the file, and tokenizer.json, to --tokenizer"),
    ),
    ("shard-uds-path", Value, PRIVATE_SOCKETS),
    ("master-addr", Value, PRIVATE_SOCKETS),
    ("master-port", Value, PRIVATE_SOCKETS),
    ("disable-custom-kernels", Switch, Unneeded("there is one set of kernels, chosen for the device")),
    ("validation-workers", Value, Unneeded("encoding threads follow from the number of cores")),
    ("waiting-served-ratio", Value, NO_PAUSES),
    ("max-waiting-tokens", Value, NO_PAUSES),
    ("enable-prefill-logprobs", Switch, ALWAYS_ON),
    ("watermark-gamma", Value, NO_WATERMARK),
    ("watermark-delta", Value, NO_WATERMARK),
    ("prometheus-port", Value, Unneeded("/metrics is served on --port")),
    ("ngrok", Switch, NO_TUNNEL),
    ("ngrok-authtoken", Value, Unneeded("there is no built-in tunnel")),
    ("ngrok-edge", Value, NO_TUNNEL),
    ("usage-stats", Value, Unneeded("no usage statistics are ever sent")),
    ("attention", Variable, ONE_KERNEL),
    ("prefix-caching", Variable, Refused(ON, "unset it, and give --no-prefix-cache")),
    ("prefill-chunking", Variable, CHUNKS),
    ("tgi-wiggle-room", Variable, Unneeded("memory is set aside for the worst step; see `shardfleet plan`")),
    ("compute-type", Variable, Unneeded("x-compute-type names the device in use")),
];

pub const FLAGS_ONLY: &[Setting] = &[
    ("env", Switch, Unneeded("`shardfleet doctor` describes the machine")),
    // The model and its files.
    ("load-format", Value, Refused(&["auto", "safetensors"], HF_FILES)),
    ("config-format", Value, Refused(&["auto", "hf"], HF_FILES)),
    ("tokenizer-mode", Value, Refused(&["auto", "hf"], HF_FILES)),
    ("hf-config-path", Value, Refused(&[], "give the keys that differ to --hf-overrides")),
    ("hf-token", Value, Refused(&[], "set HF_TOKEN, which other users cannot see in `ps`")),
    ("code-revision", Value, NO_CODE),
    ("model-impl", Value, Unneeded("each family of models has one implementation")),
    ("ignore-patterns", List, Unneeded("only the files that are used are downloaded")),
    ("use-tqdm-on-load", Switch, LOG_LEVEL),
    ("safetensors-load-strategy", Value, Unneeded("each shard maps the files, and reads only its own slice")),
    ("skip-tokenizer-init", Switch, Refused(&[], "drop it: with a tokenizer, a prompt may still be token ids")),
    ("disable-sliding-window", Switch, Refused(&[], "give --max-total-tokens no larger than the window")),
    ("pooler-config", Json, POOLER),
    ("override-pooler-config", Json, POOLER),
    ("seed", Value, Unneeded("each request has its own seed; send `seed` for a repeatable reply")),
    ("logprobs-mode", Value, Refused(&["raw_logprobs"], "the OpenAI routes give raw log-probabilities; drop it")),
    ("logits-processors", List, NO_PLUGINS),
    ("mm-processor-cache-gb", Value, Unneeded("--max-picture-bytes bounds pictures, in use or cached")),
    ("mm-encoder-tp-mode", Value, Unneeded("every shard holds the whole vision tower")),
    ("allowed-local-media-path", Value, Unneeded("no request can name a file here; send pictures as data URLs")),
    ("max-cpu-loras", Value, Unneeded("an adapter that has no slot is read from its files again")),
    ("lora-dtype", Value, Refused(&["auto", "float16", "bfloat16"], "adapters are held in 16 bits; drop it")),
    ("lora-extra-vocab-size", Value, Unneeded("an adapter that adds tokens is refused by name")),
    ("fully-sharded-loras", Switch, Unneeded("an adapter is always divided as its matrices are")),
    // Parallelism.
    ("pipeline-parallel-size", Value, TENSOR_ONLY),
    ("decode-context-parallel-size", Value, TENSOR_ONLY),
    ("prefill-context-parallel-size", Value, TENSOR_ONLY),
    ("distributed-executor-backend", Value, Refused(&["mp", "uni"], HOSTS)),
    ("data-parallel-backend", Value, Refused(&["mp"], HOSTS)),
    ("data-parallel-size-local", Value, Refused(&[], HOSTS)),
    ("data-parallel-address", Value, Refused(&[], HOSTS)),
    ("data-parallel-rpc-port", Value, Refused(&[], HOSTS)),
    ("data-parallel-rank", Value, Refused(&[], HOSTS)),
    ("data-parallel-start-rank", Value, Refused(&[], HOSTS)),
    ("data-parallel-hybrid-lb", Switch, Refused(&[], HOSTS)),
    ("data-parallel-external-lb", Switch, Refused(&[], HOSTS)),
    ("data-parallel-multi-port-external-lb", Switch, Refused(&[], HOSTS)),
    ("nnodes", Value, Refused(&["1"], HOSTS)),
    ("node-rank", Value, Refused(&["0"], HOSTS)),
    ("headless", Switch, Refused(&[], HOSTS)),
    ("disable-custom-all-reduce", Switch, Unneeded("GPUs always exchange their sums through NCCL")),
    ("enable-expert-parallel", Switch, EXPERTS),
    ("enable-eplb", Switch, EXPERTS),
    ("api-server-count", Value, Unneeded("one router serves on several threads")),
    ("disable-frontend-multiprocessing", Switch, Unneeded("the API and the scheduler always share a process")),
    // The scheduler, the KV cache and the kernels.
    ("async-scheduling", Switch, Unneeded("the next step is always planned while one runs")),
    ("no-async-scheduling", Switch, Refused(&[], "give --no-overlap, which finishes a GPU's step before the next")),
    ("num-scheduler-steps", Value, Unneeded("the next step is always planned while one runs")),
    ("scheduling-policy", Value, Unneeded("requests go in order of arrival, unless they give a `priority`")),
    ("enable-prefix-caching", Switch, Unneeded("that is the default")),
    ("prefix-caching-hash-algo", Value, Unneeded("prefixes always have a keyed 128-bit hash")),
    ("enable-chunked-prefill", Switch, ALWAYS_ON),
    ("no-enable-chunked-prefill", Switch, CHUNKS),
    ("swap-space", Value, Unneeded("a preempted request is recomputed, not swapped")),
    ("block-size", Value, Unneeded("KV blocks have 16 tokens")),
    ("cpu-offload-gb", Value, Refused(&["0", "0.0"], "weights stay on their device; use --quantize, or --num-shard")),
    ("calculate-kv-scales", Switch, Refused(&[], "drop it: an FP8 cache takes the checkpoint's scales, or else 1")),
    ("kv-cache-memory-bytes", Value, POOL_SIZE),
    ("num-gpu-blocks-override", Value, POOL_SIZE),
    ("kv-transfer-config", Json, NO_KV_TRANSFER),
    ("kv-events-config", Json, NO_KV_TRANSFER),
    ("enable-sleep-mode", Switch, Refused(&[], "with --admin-key, `shardfleet models` stops and launches models")),
    ("compilation-config", Json, NO_COMPILER),
    ("optimization-level", Value, NO_COMPILER),
    ("cuda-graph-sizes", List, NO_COMPILER),
    ("cudagraph-capture-sizes", List, NO_COMPILER),
    ("max-cudagraph-capture-size", Value, NO_COMPILER),
    ("max-seq-len-to-capture", Value, NO_COMPILER),
    ("attention-backend", Value, ONE_KERNEL),
    ("attention-config", Json, ONE_KERNEL),
    ("disable-cascade-attn", Switch, ONE_KERNEL),
    // The APIs.
    ("guided-decoding-backend", Value, Unneeded("grammars always use llguidance")),
    ("structured-outputs-config", Json, Refused(&[], "drop it: grammars always use llguidance, with its defaults")),
    ("enable-auto-tool-choice", Switch, ALWAYS_ON),
    ("enable-reasoning", Switch, ALWAYS_ON),
    ("tool-call-parser", Value, Parser(&TOOL_CALLS)),
    ("reasoning-parser", Value, Parser(&REASONING)),
    ("tool-parser-plugin", Value, PARSER_PLUGIN),
    ("reasoning-parser-plugin", Value, PARSER_PLUGIN),
    (
        "chat-template-content-format",
        Value,
        Refused(&["auto", "string"], "a template gets a message's text as a string; give such a --chat-template"),
    ),
    ("response-role", Value, Refused(&["assistant"], "replies are always the assistant's; drop it")),
    ("enable-prompt-tokens-details", Switch, ALWAYS_ON),
    ("enable-request-id-headers", Switch, ALWAYS_ON),
    ("enable-force-include-usage", Switch, Refused(&[], "send `stream_options.include_usage` with each request")),
    ("root-path", Value, Refused(&["/"], "routes are served from /; have the proxy strip its prefix")),
    ("uds", Value, Refused(&[], "the API is served over TCP; give --hostname and --port")),
    ("middleware", List, NO_PLUGINS),
    ("allowed-origins", Value, Refused(&[], "give each origin to --cors-allow-origin")),
    ("allowed-methods", Value, CORS),
    ("allowed-headers", Value, CORS),
    ("allow-credentials", Switch, CORS),
    ("ssl-ca-certs", Value, Refused(&[], CLIENT_CERTIFICATES)),
    ("ssl-cert-reqs", Value, Refused(&["0"], CLIENT_CERTIFICATES)),
    ("enable-ssl-refresh", Switch, ALWAYS_ON),
    // Logs.
    ("disable-log-stats", Switch, LOG_LEVEL),
    ("uvicorn-log-level", Value, LOG_LEVEL),
    ("max-log-len", Value, LOG_LEVEL),
    ("enable-log-requests", Switch, Unneeded("each request has a log line by default, which never holds its prompt")),
    ("enable-log-outputs", Switch, Refused(&[], "replies are never logged; log them in the client or a proxy")),
];
