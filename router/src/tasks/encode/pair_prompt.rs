//! Pairs for a reranker that was made from a chat model, and must be asked in the words that it was trained on.

use shardfleet_tokenizer::{EncodedPassage, Error, Passage, Passages};

use crate::catalog::{Model, PairPrompt};

/// As the tokenizer encodes passages, except that each pair stands in the prompt and only its document is ever cut.
pub(super) async fn encode(
    model: &Model,
    prompt: PairPrompt,
    instruction: Option<String>,
    Passages { mut texts, passages, max_tokens, keep_end, max_second_tokens }: Passages,
) -> Result<Vec<EncodedPassage>, Error> {
    let [opening, before_query, before_document, closing] = prompt.parts;
    let instruction = instruction.as_deref().unwrap_or(prompt.instruction);
    // A space belongs to the word after it, so the tokens are those of the whole text.
    let (before_document, gap) = before_document.split_at(before_document.trim_end().len());
    // Clients of other servers write the prompt themselves.
    let is_bare: Vec<_> =
        texts.iter().map(|text| !text.starts_with(opening.lines().next().unwrap_or(opening))).collect();
    let mut is_wrapped = vec![false; texts.len()];
    for (query, document) in passages.iter().filter_map(|it| Some((it.first as usize, it.second? as usize))) {
        if is_bare[query] {
            texts[document].insert_str(0, gap);
            if !std::mem::replace(&mut is_wrapped[query], true) {
                texts[query] = [opening, instruction, before_query, &texts[query], before_document].concat();
            }
        }
    }
    texts.push(closing.into());
    let each = (0..texts.len() as u32).map(|first| Passage { first, second: None }).collect();
    // One token more, so that a query that is too long by itself still shows as that.
    let request = Passages { texts, passages: each, max_tokens: max_tokens + 1, keep_end, max_second_tokens: None };
    let (encoded, [before, after]) = (model.async_tokenizer.encode_passages(request).await?, model.tokenizer.frame());
    let bare = |index: usize| &encoded[index].ids[before.len()..encoded[index].ids.len() - after.len()];
    let one = |Passage { first, second }: Passage| {
        let (first, text) = (first as usize, second.unwrap_or(first) as usize);
        let head = if second.is_some() { bare(first) } else { &[] };
        let tail = if is_wrapped[first] { bare(encoded.len() - 1) } else { &[] };
        let length = encoded[text].full_length as usize - before.len() - after.len();
        let length = length.min(max_second_tokens.map_or(usize::MAX, |most| most as usize));
        let fixed = before.len() + head.len() + tail.len() + after.len();
        let (text, kept) = (bare(text), length.min((max_tokens as usize).saturating_sub(fixed)));
        let text = if keep_end { &text[text.len() - kept..] } else { &text[..kept] };
        let ids = [before, head, text, tail, after].concat();
        EncodedPassage { ids, second_segment: None, full_length: (fixed + length) as u32 }
    };
    Ok(passages.into_iter().map(one).collect())
}
