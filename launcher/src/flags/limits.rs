//! The flags that bound one request, which keep TGI's names with defaults above what real clients send, and one key.

use clap::{Args, builder::BoolishValueParser};
use shardfleet_router::{KeyLimits, RequestLimits};

use super::parse::positive;

#[derive(Args)]
#[command(next_help_heading = "Request limits")]
pub struct LimitArgs {
    /// The most candidates of `best_of`
    #[arg(long, env = "MAX_BEST_OF", default_value_t = RequestLimits::default().max_best_of, value_parser = positive, value_name = "N")]
    max_best_of: usize,
    /// The most stop strings
    #[arg(long, env = "MAX_STOP_SEQUENCES", default_value_t = RequestLimits::default().max_stop_sequences, value_name = "N")]
    max_stop_sequences: usize,
    /// The most alternatives beside a token
    #[arg(long, env = "MAX_TOP_N_TOKENS", alias = "max-logprobs", default_value_t = RequestLimits::default().max_top_n_tokens, value_parser = alternatives, value_name = "N")]
    max_top_n_tokens: usize,
    /// The most prompts in one request [default: 256, or 2048 inputs of an encoder]
    #[arg(long, env = "MAX_CLIENT_BATCH_SIZE", value_parser = positive, value_name = "N")]
    max_client_batch_size: Option<usize>,
    /// Cut an encoder's inputs, or an image's prompt, to the limit instead of refusing them, unless a request says otherwise
    #[arg(long, env = "AUTO_TRUNCATE", value_parser = BoolishValueParser::new())]
    auto_truncate: bool,
    /// Refuse requests that need a grammar
    #[arg(long, env = "DISABLE_GRAMMAR_SUPPORT", value_parser = BoolishValueParser::new())]
    disable_grammar_support: bool,
    /// Let no request reuse the cached prefix of another
    #[arg(long, env = "SHARDFLEET_NO_PREFIX_CACHE", visible_alias = "no-enable-prefix-caching", value_parser = BoolishValueParser::new())]
    no_prefix_cache: bool,
}

impl LimitArgs {
    pub fn limits(&self) -> RequestLimits {
        let usual = RequestLimits::default();
        RequestLimits {
            max_best_of: self.max_best_of,
            max_stop_sequences: self.max_stop_sequences,
            max_top_n_tokens: self.max_top_n_tokens,
            max_client_batch_size: self.max_client_batch_size.unwrap_or(usual.max_client_batch_size),
            max_encoder_inputs: self.max_client_batch_size.unwrap_or(usual.max_encoder_inputs),
            auto_truncate: self.auto_truncate,
            grammars: !self.disable_grammar_support,
            prefix_cache: !self.no_prefix_cache,
            ..usual
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Limits for each key")]
pub struct KeyLimitArgs {
    /// The most requests of one key in a minute, over all routers that share --redis-url
    #[arg(long, env = "SHARDFLEET_KEY_REQUESTS_PER_MINUTE", value_parser = positive, value_name = "N")]
    key_requests_per_minute: Option<usize>,
    /// The most prompt and output tokens of one key in a minute
    #[arg(long, env = "SHARDFLEET_KEY_TOKENS_PER_MINUTE", value_parser = positive, value_name = "TOKENS")]
    key_tokens_per_minute: Option<usize>,
    /// Let keys reuse one another's cached prefixes, by which one can tell what another has sent
    #[arg(long, env = "SHARDFLEET_SHARE_PREFIX_CACHE", value_parser = BoolishValueParser::new())]
    pub share_prefix_cache: bool,
}

impl KeyLimitArgs {
    pub fn limits(&self) -> KeyLimits {
        KeyLimits { requests: self.key_requests_per_minute, tokens: self.key_tokens_per_minute }
    }
}

fn alternatives(text: &str) -> Result<usize, String> {
    use shardfleet_planner::MAX_ALTERNATIVES;
    text.parse()
        .ok()
        .filter(|count| *count <= MAX_ALTERNATIVES)
        .ok_or(format!("give a number from 0 to {MAX_ALTERNATIVES}"))
}
