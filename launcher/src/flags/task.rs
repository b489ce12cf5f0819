//! vLLM's flags that say what a model is for. The checkpoint decides that, so they are only checked against it.

use anyhow::{Result, ensure};
use clap::Args;

#[derive(Args, Default, Clone)]
pub struct TaskArgs {
    /// vLLM's: generate, embed, classify or score
    #[arg(long, hide = true, value_parser = ["auto", "generate", "embed", "embedding", "classify", "score", "rerank", "reward", "transcription", "draft"])]
    task: Option<String>,
    /// vLLM's: generate or pooling
    #[arg(long, hide = true, value_parser = ["auto", "generate", "pooling", "draft"])]
    runner: Option<String>,
    /// vLLM's: embed or classify
    #[arg(long, hide = true, value_parser = ["auto", "none", "embed", "classify", "reward"])]
    convert: Option<String>,
}

impl TaskArgs {
    /// `task` is the name of the model's own.
    pub fn check(&self, task: &str) -> Result<()> {
        let mut refused = Vec::new();
        for (flag, value) in [("--task", &self.task), ("--runner", &self.runner), ("--convert", &self.convert)] {
            let able: &[&str] = match value.as_deref() {
                None | Some("auto" | "none") => continue,
                Some("generate") => &["generate"],
                Some("embed" | "embedding") => &["embed"],
                // A reranker is a classifier with one label.
                Some("classify") => &["classify", "rerank", "token_classify"],
                Some("score" | "rerank") => &["rerank"],
                Some("pooling") => &["embed", "classify", "rerank", "token_classify"],
                Some(_) => &[],
            };
            refused.extend((!able.contains(&task)).then(|| format!("{flag} {}", value.as_deref().unwrap_or_default())));
        }
        ensure!(
            refused.is_empty(),
            "{} cannot be honoured: this model's task is {task}, and a model is never converted to another. Drop the \
             flag, or serve a model that was made for that task",
            refused.join(" and ")
        );
        Ok(())
    }
}
