//! The flags of speculative decoding, in our spelling and vLLM's.

use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use clap::{Args, builder::BoolishValueParser, value_parser};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardfleet_checkpoint::{ModelConfig, Source};
use shardfleet_shard::MAX_DRAFT;

use super::{as_text, parse::json_object, quantize::QuantizeArg};

/// A draft model stops sooner by itself where it is unsure.
const USUAL_TOKENS: u8 = 8;
/// A head is trained to guess one token ahead, and is soon wrong beyond that.
const USUAL_HEAD_TOKENS: u8 = 3;
/// vLLM's name for no draft model at all.
const NGRAMS: [&str; 2] = ["ngram", "[ngram]"];

#[derive(Args, Clone, Default, Serialize, Deserialize)]
#[command(next_help_heading = "Speculative decoding, which changes no output")]
pub struct DraftArgs {
    /// Guess up to this many tokens a step, at most 16: by the draft model or head, or else from the prompt and the output so far [default: 8 with a draft model, 3 with a head, or else 0]
    #[arg(long, env = "SPECULATE", aliases = ["num-speculative-tokens", "spec-tokens"], value_name = "N", value_parser = value_parser!(u8).range(..=MAX_DRAFT as i64))]
    speculate: Option<u8>,
    /// A much smaller model with the same vocabulary, which makes the guesses: a hub id or a folder
    #[arg(long, env = "SHARDFLEET_DRAFT_MODEL_ID", aliases = ["speculative-model", "spec-model"], value_name = "MODEL")]
    draft_model_id: Option<String>,
    /// Its branch, tag or commit [default: main]
    #[arg(long, env = "SHARDFLEET_DRAFT_REVISION", value_name = "REVISION")]
    draft_revision: Option<String>,
    /// Round its weights to fp8, int8 or int4, which makes it faster and its guesses a little worse
    #[arg(long, env = "SHARDFLEET_DRAFT_QUANTIZE", value_parser = str::parse::<QuantizeArg>, value_name = "MODE")]
    #[serde(default, with = "as_text::optional")]
    draft_quantize: Option<QuantizeArg>,
    /// Guess with the model's own head for multi-token prediction (MTP), as Qwen3-Next, Qwen3.5 and GLM-4.5 have
    #[arg(long, env = "SHARDFLEET_DRAFT_HEAD", value_parser = BoolishValueParser::new())]
    #[serde(default)]
    draft_head: bool,
    /// vLLM's form of those five, such as {"model": "...", "num_speculative_tokens": 5}
    #[arg(long, env = "SHARDFLEET_SPECULATIVE_CONFIG", value_parser = vllm_config, value_name = "JSON")]
    #[serde(skip)]
    speculative_config: Option<Box<DraftArgs>>,
    /// vLLM's flag, and the key of its JSON.
    #[arg(long = "spec-method", hide = true, value_parser = str::parse::<Method>)]
    #[serde(skip)]
    method: Option<Method>,
}

/// Where guesses come from.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    Ngrams,
    Model,
    Head,
}

impl FromStr for Method {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match name {
            "ngram" => Self::Ngrams,
            "draft_model" => Self::Model,
            // vLLM treats these alike.
            "mtp" | "qwen3_next_mtp" | "qwen3_5_mtp" | "glm4_moe_mtp" | "deepseek_mtp" => Self::Head,
            _ => bail!("the `method` {name:?} is not supported; draft_model, mtp and ngram are"),
        })
    }
}

impl DraftArgs {
    /// A flag of ours outranks the same setting in vLLM's JSON.
    fn merged(&self) -> Self {
        let (own, json) = (self.clone(), self.speculative_config.clone().unwrap_or_default());
        // Deployment templates often set a variable to nothing.
        let text = |own: Option<String>, json: Option<String>| own.into_iter().chain(json).find(|it| !it.is_empty());
        let method = own.method.or(json.method);
        Self {
            speculate: own.speculate.or(json.speculate).or((method == Some(Method::Ngrams)).then_some(USUAL_TOKENS)),
            method,
            draft_model_id: text(own.draft_model_id, json.draft_model_id).filter(|it| !NGRAMS.contains(&it.as_str())),
            draft_revision: text(own.draft_revision, json.draft_revision),
            draft_quantize: own.draft_quantize.or(json.draft_quantize),
            draft_head: own.draft_head || method == Some(Method::Head),
            speculative_config: None,
        }
    }

    /// The most tokens in a draft.
    pub fn tokens(&self) -> usize {
        let Self { speculate, draft_model_id, draft_head, .. } = self.merged();
        speculate
            .or(draft_model_id.map(|_| USUAL_TOKENS))
            .unwrap_or(if draft_head { USUAL_HEAD_TOKENS } else { 0 })
            .into()
    }

    /// Has `config` use its draft head, if that is asked for.
    pub(super) fn apply(&self, config: &mut ModelConfig) -> Result<()> {
        let Self { draft_head, draft_model_id, method, .. } = self.merged();
        match (method, &draft_model_id) {
            (Some(Method::Model), None) => {
                bail!("the method draft_model needs a `model` in --speculative-config, or --draft-model-id")
            }
            (Some(Method::Ngrams), _) if draft_head || draft_model_id.is_some() => {
                bail!("the method ngram uses neither a draft model nor --draft-head: drop the method, or those")
            }
            (Some(Method::Head), Some(_)) => {
                bail!("the method mtp uses the served model's own head: drop the draft `model`")
            }
            _ if !draft_head => return Ok(()),
            _ => {}
        }
        ensure!(draft_model_id.is_none(), "give either --draft-head or a draft model, and not both");
        ensure!(self.tokens() > 0, "--draft-head is of no use with --speculate 0: drop one of them");
        let Some(head) = &mut config.draft_head else {
            bail!(
                "--draft-head (vLLM's method mtp) needs a model with a head for multi-token prediction, such as Qwen3-Next, \
                 Qwen3.5 or GLM-4.5. For this one, give --draft-model-id or just --speculate"
            );
        };
        head.is_used = true;
        Ok(())
    }

    /// The draft model, and how it is to be held.
    pub fn model(&self) -> Result<Option<(Source, QuantizeArg)>> {
        let Self { draft_model_id, draft_revision: revision, draft_quantize, .. } = self.merged();
        let Some(model_id) = draft_model_id else {
            ensure!(
                revision.is_none() && draft_quantize.is_none(),
                "--draft-revision and --draft-quantize (`revision` and `quantization` in --speculative-config) need --draft-model-id"
            );
            return Ok(None);
        };
        ensure!(self.tokens() > 0, "a draft model is of no use with --speculate 0: drop one of them");
        Ok(Some((Source { model_id, revision }, draft_quantize.unwrap_or(QuantizeArg::None))))
    }

    /// With the folder that `config` has its draft model from, so that a shard needs no hub to find it.
    pub(super) fn pinned_to(&self, config: &ModelConfig) -> Self {
        let draft_model_id = config.draft.as_ref().map(|draft| draft.dir.display().to_string());
        Self { speculate: Some(self.tokens() as u8), draft_model_id, draft_revision: None, ..self.merged() }
    }
}

fn vllm_config(text: &str) -> Result<Box<DraftArgs>> {
    let mut args = DraftArgs::default();
    for (key, value) in json_object(text).map_err(anyhow::Error::msg)? {
        match (key.as_str(), value) {
            (_, Value::Null) => {}
            ("model", Value::String(model)) => args.draft_model_id = Some(model),
            ("revision", Value::String(revision)) => args.draft_revision = Some(revision),
            ("quantization", Value::String(mode)) => {
                args.draft_quantize = Some(mode.parse().map_err(anyhow::Error::msg)?)
            }
            ("num_speculative_tokens", count) => {
                match count.as_u64().filter(|it| (1..=MAX_DRAFT as u64).contains(it)) {
                    Some(count) => args.speculate = Some(count as u8),
                    None => bail!("`num_speculative_tokens` must be a number from 1 to {MAX_DRAFT}"),
                }
            }
            ("method", Value::String(method)) => args.method = Some(method.parse()?),
            // None could change a reply, and each is decided here as the server runs.
            (
                "prompt_lookup_min"
                | "prompt_lookup_max"
                | "disable_by_batch_size"
                | "draft_tensor_parallel_size"
                | "max_model_len",
                _,
            ) => {}
            (_, value) => bail!(
                "{key:?}: {value} is not supported; give `model`, `revision`, `quantization`, `method` or `num_speculative_tokens`"
            ),
        }
    }
    Ok(Box::new(args))
}
