//! A plan as text.

use std::fmt;

use crate::{Hardware, ImagePlan, Plan, ROUTER_BYTES};
use shardfleet_checkpoint::Size;

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (needed, usable) = (Size(self.needed_bytes()), Size(self.hardware.usable_bytes()));
        write!(f, "{} weights in {}", self.weights, counted(self.num_shard, "shard"))?;
        match self.hardware {
            Hardware::Cpu { .. } => writeln!(
                f,
                " of {} on the CPU: {needed} of the {usable} free, with {} for the router",
                counted(self.threads, "thread"),
                Size(ROUTER_BYTES)
            )?,
            Hardware::Gpus { memory_bytes, .. } => {
                writeln!(f, " on GPUs of {}: at most {needed} of the {usable} usable on each", Size(memory_bytes))?;
            }
        }

        write!(f, "{} parameters", rounded(self.parameters))?;
        if self.active_parameters < self.parameters {
            write!(f, ", of which a token uses {}", rounded(self.active_parameters))?;
        }

        writeln!(f, "\n")?;
        let header = ["rank", "heads", "KV heads", "MLP columns", "vocabulary", "weights", "workspace", "KV", "total"];
        let mut rows = vec![header.map(str::to_owned).to_vec()];
        for shard in &self.shards {
            let slice = &shard.slice;
            let ranges = [&slice.heads, &slice.kv_heads, &slice.mlp, &slice.vocab]
                .map(|it| format!("{}-{}", it.start, it.end - 1));
            let sizes = [shard.weights_bytes, shard.workspace_bytes, shard.cache_bytes(), shard.total_bytes()];
            rows.push(
                [shard.rank.to_string()]
                    .into_iter()
                    .chain(ranges)
                    .chain(sizes.map(|it| Size(it).to_string()))
                    .collect(),
            );
        }
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        let widths: Vec<usize> = (0..header.len()).map(width).collect();
        let applies =
            |column: &usize| self.image.is_none() || !["KV heads", "vocabulary", "KV"].contains(&header[*column]);
        for row in &rows {
            let cell = |column: usize| format!("{:>1$}", row[column], widths[column]);
            let cells: Vec<_> = (0..header.len()).filter(applies).map(cell).collect();
            writeln!(f, "{}", cells.join("  "))?;
        }

        let budgets = &self.budgets;
        let values = [
            ("--max-input-tokens", budgets.max_input_tokens),
            ("--max-total-tokens", budgets.max_total_tokens),
            ("--max-batch-prefill-tokens", budgets.max_batch_prefill_tokens),
            ("--max-batch-total-tokens", budgets.max_batch_total_tokens),
            ("--max-batch-size", budgets.max_batch_size),
        ];
        for ((flag, value), meaning) in values.into_iter().zip(self.budget_meanings) {
            meaning.map_or(Ok(()), |meaning| write!(f, "\n{flag:<26} {value:>8}  {meaning}"))?;
        }
        if let Some(ImagePlan { max_size, text_encoder_device }) = self.image {
            write!(f, "\n{:<25} {max_size:>9}  the most pixels in an image, of any shape", "--max-image-size")?;
            write!(f, "\n{:<25} {text_encoder_device:>9}  where CLIP and T5 run", "--text-encoder-device")?;
        }
        if let Some(count) = self.full_length_requests {
            let (requests, tokens) = (counted(count, "full-length request"), budgets.max_total_tokens);
            write!(f, "\n\nThe KV pool holds {requests} of {tokens} tokens at once, or more that are shorter.")?;
        }
        if !self.notes.is_empty() {
            writeln!(f)?;
        }
        self.notes.iter().try_for_each(|note| write!(f, "\nnote: {note}"))
    }
}

/// As model cards write it.
fn rounded(parameters: u64) -> String {
    match parameters as f64 {
        count @ 1e9.. => format!("{:.1}B", count / 1e9),
        count => format!("{:.1}M", count / 1e6),
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
