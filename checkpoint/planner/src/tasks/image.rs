//! A pipeline's budgets. It has no KV pool, so where other tasks have that, it has the tokens of its largest image.

use shardfleet_checkpoint::{ImageSpec, Size, Slice};
use shardfleet_shard::PipelineFootprint;

use crate::{
    BLOCK_SIZE, Budgets, ImagePlan, ImageSize, Plan, ShardPlan, ShardSlice, TextEncoderDevice,
    options::{CONTEXT, FlagRules, INPUT, POOL, PREFILL, PlanOptions, TOTAL},
    solve::{Budgeting, Problem},
};

const fn size(width: usize, height: usize) -> ImageSize {
    ImageSize { width, height }
}

/// What a GPU is given if it has the room, largest first. FLUX.1 was trained on up to two million pixels.
const ROOMY_SIZES: [ImageSize; 2] = [size(2048, 1024), size(1536, 1024)];
/// What clients ask for unless they are told otherwise.
const USUAL_SIZE: ImageSize = size(1024, 1024);
const SMALL_SIZES: [ImageSize; 4] = [USUAL_SIZE, size(768, 768), size(512, 512), size(256, 256)];
/// Each step is one image's. More of them open only let a short request pass long ones.
const USUAL_BATCH_SIZE: usize = 8;

fn tokens(spec: &ImageSpec, size: ImageSize) -> usize {
    (size.width.div_ceil(spec.token_pixels())) * (size.height.div_ceil(spec.token_pixels()))
}

/// Where nothing is said yet, they count as being on the host, which is the least that a GPU can hold.
fn is_on_host(problem: &Problem<'_>) -> bool {
    !problem.hardware.is_cpu() && problem.options.text_encoder_device != Some(TextEncoderDevice::Cuda)
}

/// The same, with the text encoders on the GPUs unless a flag has placed them.
fn on_gpus<'a>(problem: &Problem<'a>) -> Problem<'a> {
    let text_encoder_device = problem.options.text_encoder_device.or(Some(TextEncoderDevice::Cuda));
    Problem { options: PlanOptions { text_encoder_device, ..problem.options }, ..*problem }
}

impl Budgeting for ImageSpec {
    fn flag_rules(&self) -> FlagRules {
        FlagRules { at_least_two: &[], bounds: &[(INPUT, 0, CONTEXT, "the model knows no longer prompts")] }
    }

    fn meanings(&self) -> [Option<&'static str>; 5] {
        [Some("the longest prompt"), None, None, None, Some("images that take turns at steps")]
    }

    fn least_pool(&self, problem: &Problem<'_>) -> usize {
        tokens(self, problem.options.max_image_size.unwrap_or(USUAL_SIZE))
    }

    fn budgets(&self, problem: &Problem<'_>, image_tokens: usize) -> Budgets {
        let max_input_tokens = problem.options.max_input_tokens.unwrap_or(Self::TEXT_TOKENS);
        let step = max_input_tokens + image_tokens;
        Budgets {
            max_input_tokens,
            max_total_tokens: step,
            max_batch_prefill_tokens: step,
            // A router takes no sequence that the whole blocks of the pool would not hold.
            max_batch_total_tokens: step.next_multiple_of(BLOCK_SIZE),
            max_batch_size: problem.options.max_batch_size.unwrap_or(USUAL_BATCH_SIZE),
        }
    }

    fn parameters(&self, problem: &Problem<'_>, budgets: &Budgets) -> [u64; 2] {
        let whole = Slice::of(problem.config, 0, 1).expect("any model fits one rank");
        let model = (problem.config, problem.dtype, &whole);
        [problem
            .hardware
            .with_footprint(1, |device| PipelineFootprint::of_rank(model, budgets, true, device))
            .parameters; 2]
    }

    fn shards(&self, problem: &Problem<'_>, [num_shard, threads]: [usize; 2], budgets: &Budgets) -> Vec<ShardPlan> {
        let shard = |rank| {
            let slice = Slice::of(problem.config, rank, num_shard).expect("the shard count was checked");
            let (model, heads) = ((problem.config, problem.dtype, &slice), slice.share_of(self.transformer.heads));
            let count = |device: &_| PipelineFootprint::of_rank(model, budgets, !is_on_host(problem), device);
            let PipelineFootprint { weights_bytes, workspace_bytes, .. } =
                problem.hardware.with_footprint(threads, count);
            let mlp = slice.mlp_columns(self.transformer.intermediate_size());
            let slice = ShardSlice { kv_heads: heads.clone(), heads, mlp, vocab: slice.vocab };
            let [kv_bytes, kv_bytes_per_token, window_bytes, state_bytes] = [0; 4];
            ShardPlan {
                rank,
                slice,
                weights_bytes,
                workspace_bytes,
                kv_bytes,
                kv_bytes_per_token,
                window_bytes,
                state_bytes,
            }
        };
        (0..num_shard).map(shard).collect()
    }

    /// On the host, a prompt costs seconds.
    fn choose_shards(&self, problem: &Problem<'_>, fitting: &[usize]) -> (usize, String) {
        let whole = on_gpus(problem);
        match fitting.iter().copied().find(|&count| whole.fits(count, problem.least_pool())) {
            Some(count) if count > fitting[0] => (
                count,
                format!("that also hold the text encoders; with --text-encoder-device cpu, {} would do", fitting[0]),
            ),
            _ => (fitting[0], "that fit".into()),
        }
    }

    fn plan(&self, asked: &Problem<'_>, num_shard: usize) -> Plan {
        let problem = Some(on_gpus(asked)).filter(|it| it.fits(num_shard, asked.least_pool())).unwrap_or(*asked);
        let roomy = || {
            ROOMY_SIZES.into_iter().find(|&it| !problem.hardware.is_cpu() && problem.fits(num_shard, tokens(self, it)))
        };
        let max_size = asked.options.max_image_size.or_else(roomy).unwrap_or(USUAL_SIZE);
        let plan = problem.plan_with(num_shard, tokens(self, max_size));
        let on_gpu = !problem.hardware.is_cpu() && !is_on_host(&problem);
        let text_encoder_device = if on_gpu { TextEncoderDevice::Cuda } else { TextEncoderDevice::Cpu };

        let mut notes = problem.notes_on_placement(&plan);
        let t5 = problem.config.t5_quantize().map_or_else(|| problem.dtype.to_string(), |mode| mode.name().into());
        notes.push(if is_on_host(&problem) {
            let host = PipelineFootprint::of_text_encoders(problem.config, problem.dtype, &plan.budgets);
            let bytes = Size(host.weights_bytes + host.workspace_bytes);
            let why =
                if asked.options.text_encoder_device.is_none() { ", since the GPUs have no room for them" } else { "" };
            format!("CLIP and T5 ({t5}) run on the CPU, in {bytes} of the host's memory{why}. Rank 0 also has the VAE")
        } else if num_shard > 1 {
            format!("the transformer and T5 ({t5}) are divided among the shards. Rank 0 also has CLIP and the VAE")
        } else {
            format!("the shard has the transformer, T5 ({t5}), CLIP and the VAE")
        });
        let idle = asked
            .options
            .flags()
            .into_iter()
            .filter(|(flag, given)| given.is_some() && [TOTAL, PREFILL, POOL].contains(flag));
        notes
            .extend(idle.map(|(flag, _)| format!("{flag} has no effect on images: --max-image-size sets their limit")));
        Plan { notes, image: Some(ImagePlan { max_size, text_encoder_device }), ..plan }
    }

    fn smaller_budgets<'a>(&self, asked: &Problem<'a>) -> Option<Problem<'a>> {
        let with = |options| Problem { options, ..*asked };
        let given = asked.options.text_encoder_device;
        let on_host =
            with(PlanOptions { text_encoder_device: given.and(Some(TextEncoderDevice::Cpu)), ..asked.options });
        let smaller = SMALL_SIZES.map(|it| with(PlanOptions { max_image_size: Some(it), ..on_host.options }));
        [on_host].into_iter().chain(smaller).find(Problem::is_solvable)
    }
}
