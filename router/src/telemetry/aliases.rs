//! The same figures under the names that others' dashboards, autoscalers and gateways read.
//!
//! Each has one series for a model, since Kubernetes' endpoint picker takes one and does not add them up.

use super::{
    families::Read::{self, Counter, Gauge, Histogram},
    metrics::{FINISHES, Outcome, PHASES},
    sink::{Kind, Sink},
    snapshot::{ModelView, Snapshot},
};

type Table = &'static [(&'static str, Read<ModelView>)];

const VLLM: Table = &[
    ("vllm:num_requests_waiting", Gauge(|m| m.now.queued as f64)),
    ("vllm:num_requests_running", Gauge(|m| m.now.running as f64)),
    ("vllm:kv_cache_usage_perc", Gauge(|m| m.now.kv_usage())),
    ("vllm:gpu_cache_usage_perc", Gauge(|m| m.now.kv_usage())),
    ("vllm:prompt_tokens_total", Counter(|m| m.work.prompt_tokens as f64)),
    ("vllm:generation_tokens_total", Counter(|m| m.work.generated_tokens as f64)),
    ("vllm:prefix_cache_queries_total", Counter(|m| m.work.prompt_tokens as f64)),
    ("vllm:prefix_cache_hits_total", Counter(|m| m.work.cached_tokens as f64)),
    ("vllm:num_preemptions_total", Counter(|m| m.work.preemptions as f64)),
    ("vllm:spec_decode_num_draft_tokens_total", Counter(|m| m.work.drafted as f64)),
    ("vllm:spec_decode_num_accepted_tokens_total", Counter(|m| m.work.accepted as f64)),
    ("vllm:time_to_first_token_seconds", Histogram(|m| m.requests.first_token.buckets())),
    ("vllm:inter_token_latency_seconds", Histogram(|m| m.work.token_gap.buckets())),
    ("vllm:request_time_per_output_token_seconds", Histogram(|m| m.requests.per_token.buckets())),
    ("vllm:e2e_request_latency_seconds", Histogram(|m| m.requests.duration.buckets())),
    ("vllm:request_queue_time_seconds", Histogram(|m| m.requests.queue.buckets())),
    ("vllm:request_prefill_time_seconds", Histogram(|m| m.requests.prefill.buckets())),
    ("vllm:request_decode_time_seconds", Histogram(|m| m.requests.decode.buckets())),
    ("vllm:request_prompt_tokens", Histogram(|m| m.requests.prompt_tokens.buckets())),
    ("vllm:request_generation_tokens", Histogram(|m| m.requests.generated_tokens.buckets())),
];

const TGI: Table = &[
    ("tgi_queue_size", Gauge(|m| m.now.queued as f64)),
    ("tgi_batch_current_size", Gauge(|m| m.now.running as f64)),
    ("tgi_batch_current_max_tokens", Gauge(|m| (m.now.blocks_used * m.now.block_size) as f64)),
    ("tgi_batch_max_total_tokens", Gauge(|m| (m.now.blocks * m.now.block_size) as f64)),
    ("tgi_request_success", Counter(|m| m.requests.outcomes[Outcome::Ok as usize] as f64)),
    ("tgi_request_duration", Histogram(|m| m.requests.duration.buckets())),
    ("tgi_request_validation_duration", Histogram(|m| m.requests.validation.buckets())),
    ("tgi_request_queue_duration", Histogram(|m| m.requests.queue.buckets())),
    ("tgi_request_inference_duration", Histogram(|m| m.requests.inference.buckets())),
    ("tgi_request_mean_time_per_token_duration", Histogram(|m| m.requests.per_token.buckets())),
    ("tgi_request_input_length", Histogram(|m| m.requests.prompt_tokens.buckets())),
    ("tgi_request_generated_tokens", Histogram(|m| m.requests.generated_tokens.buckets())),
    ("tgi_request_max_new_tokens", Histogram(|m| m.requests.max_tokens.buckets())),
    ("tgi_batch_next_size", Histogram(|m| m.work.batch.buckets())),
];

const TGI_FAILURES: [(&str, &[Outcome]); 5] = [
    ("validation", &[Outcome::Invalid, Outcome::Unauthorized]),
    ("overloaded", &[Outcome::Overloaded, Outcome::RateLimited]),
    ("generation", &[Outcome::Failed]),
    ("incomplete", &[Outcome::Unavailable]),
    ("dropped", &[Outcome::Cancelled]),
];

const GEN_AI: Table = &[
    ("gen_ai.server.request.duration", Histogram(|m| m.requests.duration.buckets())),
    ("gen_ai.server.time_to_first_token", Histogram(|m| m.requests.first_token.buckets())),
    ("gen_ai.server.time_per_output_token", Histogram(|m| m.requests.per_token.buckets())),
];

pub(super) fn write_vllm(Snapshot { models, .. }: &Snapshot, sink: &mut dyn Sink) {
    const HELP: &str = "As in vLLM";
    const ENGINE: (&str, &str) = ("engine", "0");
    for (name, read) in VLLM {
        sink.family(name, read.kind(), HELP);
        models.iter().for_each(|model| read.write(model, &[("model_name", &model.name), ENGINE], sink));
    }
    sink.family("vllm:request_success_total", Kind::Counter, HELP);
    for model in models {
        for (reason, count) in FINISHES.into_iter().zip(model.requests.finishes) {
            sink.number(&[("model_name", &model.name), ENGINE, ("finished_reason", reason)], count as f64);
        }
    }
    sink.family("vllm:cache_config_info", Kind::Gauge, HELP);
    for ModelView { name, now, .. } in models.iter().filter(|model| model.now.blocks > 0) {
        let (size, blocks) = (now.block_size.to_string(), now.blocks.to_string());
        sink.number(&[("model_name", name), ENGINE, ("block_size", &size), ("num_gpu_blocks", &blocks)], 1.0);
    }
}

pub(super) fn write_tgi(Snapshot { models, nameless, .. }: &Snapshot, sink: &mut dyn Sink) {
    const HELP: &str = "As in Text Generation Inference";
    for (name, read) in TGI {
        sink.family(name, read.kind(), HELP);
        models.iter().for_each(|model| read.write(model, &[("model", &model.name)], sink));
    }
    sink.family("tgi_request_count", Kind::Counter, HELP);
    for model in models.iter().chain([nameless]) {
        sink.number(&[("model", &model.name)], model.requests.outcomes.iter().sum::<u64>() as f64);
    }
    sink.family("tgi_request_failure", Kind::Counter, HELP);
    for model in models.iter().chain([nameless]) {
        for (err, outcomes) in TGI_FAILURES {
            let count: u64 = outcomes.iter().map(|&outcome| model.requests.outcomes[outcome as usize]).sum();
            sink.number(&[("model", &model.name), ("err", err)], count as f64);
        }
    }
    let of_steps = [
        ("tgi_batch_inference_count", Kind::Counter),
        ("tgi_batch_inference_success", Kind::Counter),
        ("tgi_batch_inference_duration", Kind::Histogram),
        ("tgi_batch_forward_duration", Kind::Histogram),
    ];
    for (name, kind) in of_steps {
        sink.family(name, kind, HELP);
        for model in models {
            for (method, times) in PHASES.into_iter().zip(&model.work.step) {
                let labels = [("model", &*model.name), ("method", method)];
                match kind {
                    Kind::Histogram => sink.histogram(&labels, times.buckets()),
                    _ => sink.number(&labels, times.buckets().count() as f64),
                }
            }
        }
    }
}

pub(super) fn write_gen_ai(Snapshot { models, .. }: &Snapshot, sink: &mut dyn Sink) {
    const PROVIDER: (&str, &str) = ("gen_ai.provider.name", "shardfleet");
    for (name, read) in GEN_AI {
        sink.family(name, read.kind(), "As in OpenTelemetry's GenAI conventions");
        models.iter().for_each(|model| read.write(model, &[("gen_ai.request.model", &model.name), PROVIDER], sink));
    }
}
