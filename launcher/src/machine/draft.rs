//! Finds a draft model, and checks that it suits the model that it is to guess for.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use shardfleet_checkpoint::{Checkpoint, DraftSpec, Files, HubOptions, ModelConfig, Overrides, Task, Vision, open};
use shardfleet_tokenizer::{Tokenizer, VocabularyFiles};

use crate::flags::draft::DraftArgs;

/// Gives `config` the draft model that the flags name, if they name one, with these of its `files`.
pub async fn open_named(args: &DraftArgs, config: &mut ModelConfig, files: Files, hub: &HubOptions) -> Result<()> {
    let Some((source, quantize)) = args.model()? else { return Ok(()) };
    let read = async {
        ensure!(matches!(config.task, Task::Generate(_)), "only a model that generates text takes one");
        let text_only = Overrides { language_model_only: true, ..Overrides::default() };
        let checkpoint = open(&source, &text_only, files, hub).await?;
        let mut own = quantize.apply(checkpoint.config()?)?;
        ensure!(matches!(own.task, Task::Generate(_)), "it does not generate text");
        ensure!(
            !own.is_recurrent(),
            "its recurrent layers cannot take back a wrong guess: choose a model with attention alone"
        );
        (own.vision, own.window_pool) = (Vision::Absent, false);
        Ok(DraftSpec { dir: std::path::absolute(&checkpoint.dir)?, config: own })
    };
    let draft = read.await.with_context(|| format!("cannot use the draft model {}", source.model_id))?;
    config.draft = Some(Box::new(draft));
    Ok(())
}

/// Refuses a draft model in which an id stands for other text. Special tokens may differ, as between Llama's releases.
pub fn check_vocabulary(checkpoint: &Checkpoint, config: &ModelConfig) -> Result<()> {
    let Some(draft) = &config.draft else { return Ok(()) };
    let load = |dir: &Path| Tokenizer::without_templates(&VocabularyFiles::read(dir)?);
    let tokenizers = [load(&checkpoint.tokenizer_dir)?, load(&draft.dir)?];
    for id in 0..config.vocab_size.max(draft.config.vocab_size) as u32 {
        let [model, own] = tokenizers.each_ref().map(|it| it.token_name(id));
        if model != own && !tokenizers.iter().any(|it| it.is_special(id)) {
            let [model, own] = [model, own].map(|name| name.map_or("absent".into(), |name| format!("{name:?}")));
            bail!(
                "the draft model in {} has another vocabulary: its token {id} is {own}, and the model's is {model}. Choose a \
                 smaller model of the same family, or give --speculate without one",
                draft.dir.display()
            );
        }
    }
    Ok(())
}
