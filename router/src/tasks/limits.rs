//! The limits on one request that an operator may change.

/// The limits on one request that an operator may change.
#[derive(Clone, Copy, Debug)]
pub struct RequestLimits {
    pub max_best_of: usize,
    pub max_stop_sequences: usize,
    /// Alternatives beside a scored token. The shards have a limit too.
    pub max_top_n_tokens: usize,
    /// Prompts in a list.
    pub max_client_batch_size: usize,
    /// Inputs in one request to an encoder.
    pub max_encoder_inputs: usize,
    /// Whether an encoder's inputs are cut to its limit where a request does not say, and an image's prompt always.
    pub auto_truncate: bool,
    /// Threads for the routes that tokenize and detokenize.
    pub validation_workers: usize,
    /// Whether structured output and forced tool calls are served.
    pub grammars: bool,
    /// Whether a request may reuse the cached prefix of another.
    pub prefix_cache: bool,
}

impl Default for RequestLimits {
    fn default() -> Self {
        Self {
            max_best_of: 16,
            max_stop_sequences: 64,
            max_top_n_tokens: 20,
            max_client_batch_size: 256,
            max_encoder_inputs: 2048,
            auto_truncate: false,
            validation_workers: 2,
            grammars: true,
            prefix_cache: true,
        }
    }
}
