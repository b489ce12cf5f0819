//! Filling masks, with the replies of transformers' pipeline.

use shardfleet_proto::shard::TokenOutput;
use shardfleet_tokenizer::{Input as Text, Tokenizer};

use super::{
    inputs::{Inputs, place},
    run::{EncodeOutput, Row, run},
};
use crate::{
    catalog::Purpose,
    context::RequestContext,
    error::Error,
    tasks::Tasks,
    validate::{at_most, excerpt, within},
};

/// For one input, over all its masks. Each repeats the whole text.
const MAX_GUESSES: usize = 1000;
const MAX_TARGETS: usize = 1000;
const MAX_TARGET_BYTES: usize = 256;
/// A token of a guess's text, in the guess and in the reply.
const TOKEN_BYTES: usize = 12;

pub(crate) struct MaskParams {
    pub top_k: Option<i64>,
    /// The only words to guess. One that is not a token stands for its first.
    pub targets: Vec<String>,
}

pub(crate) struct Guess {
    pub score: f32,
    pub token: u32,
    pub text: String,
    /// The input with this mask filled.
    pub sequence: String,
}

/// For each mask of each input, the guesses, likeliest first.
pub(crate) async fn fill_masks(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    inputs: Inputs,
    MaskParams { top_k, targets }: MaskParams,
) -> Result<EncodeOutput<Vec<Vec<Guess>>>, Error> {
    context.record.begin("classify");
    let model = tasks.catalog.find_for(model, Purpose::FillMask, &context.record)?;
    let (tokenizer, vocab_size) = (model.tokenizer.clone(), model.group()?.vocab_size);
    let mask =
        tokenizer.usual_token("mask").ok_or_else(|| Error::invalid("model", "has a tokenizer with no `mask_token`"))?;
    let name = tokenizer.token_name(mask).unwrap_or_default();
    at_most("targets", targets.len(), MAX_TARGETS, "words")?;
    let mut targets = targets.iter().map(|word| target(&tokenizer, word, vocab_size)).collect::<Result<Vec<_>, _>>()?;
    targets.sort_unstable();
    targets.dedup();
    let choices = if targets.is_empty() { vocab_size as usize } else { targets.len() };
    let top_k = (within("top_k", top_k.unwrap_or(5), 1..=MAX_GUESSES as i64)? as usize).min(choices);
    let (field, count) = (inputs.field, inputs.list.len());
    let check = |index, ids: &[u32]| match ids.iter().filter(|&&id| id == mask).count() {
        0 => Err(Error::invalid(place(field, index, count), format!("has no {name} to fill; to embed it, use /embed"))),
        masks => {
            at_most(&place(field, index, count), masks * top_k, MAX_GUESSES, "guesses, as masks times `top_k`")?;
            context.memory.try_grow(masks * top_k * ids.len() * TOKEN_BYTES)
        }
    };
    let asked = TokenOutput { mask_token: Some(mask), top_k: top_k as u32, targets };
    let rows = run(tasks, context, &model, inputs, Some(asked), check).await?;
    tasks.workers.run(rows.info.tokens * top_k, move || rows.map(|row| guesses(&tokenizer, row, mask, top_k))).await
}

fn target(tokenizer: &Tokenizer, word: &str, vocab_size: u32) -> Result<u32, Error> {
    at_most("targets", word.len(), MAX_TARGET_BYTES, "bytes in one word")?;
    let first =
        || tokenizer.encode(&Text::Text { text: word.into(), add_special_tokens: false }).ok()?.ids.first().copied();
    let unknown = || Error::invalid("targets", format!("has {:?}, which is no token of this model", excerpt(word)));
    tokenizer.token_id(word).or_else(first).filter(|&id| id < vocab_size).ok_or_else(unknown)
}

fn guesses(tokenizer: &Tokenizer, Row { ids, values }: Row, mask: u32, top_k: usize) -> Vec<Vec<Guess>> {
    let masks: Vec<_> = (0..ids.len()).filter(|&at| ids[at] == mask).collect();
    let of = |(&at, pairs): (&usize, &[[f32; 2]])| {
        let guess = |&[token, score]: &[f32; 2]| {
            let (token, mut filled) = (token as u32, ids.clone());
            filled[at] = token;
            // Other masks are special tokens too, and must show.
            Guess {
                score,
                token,
                text: tokenizer.decode(&[token], false),
                sequence: tokenizer.decode(&filled, masks.len() == 1),
            }
        };
        pairs.iter().map(guess).collect()
    };
    masks.iter().zip(values[1..].as_chunks().0.chunks(top_k)).map(of).collect()
}
