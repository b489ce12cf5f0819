//! GLM-4's original `tokenizer.model`, a tiktoken file, rewritten as the `tokenizer.json` that encodes alike.

use std::{collections::HashMap, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value, json};

use crate::{Error, files::read_text, spelling::letter_of};

/// The file holds only the tokens. How text is cut into words, and how it starts, belong to this class.
pub(crate) const CLASS: &str = "ChatGLM4Tokenizer";
const WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const START: [&str; 2] = ["[gMASK]", "<sop>"];
/// Finding a token's merge takes the square of its length.
const MAX_TOKEN_BYTES: usize = 1024;

type Ranks = HashMap<Vec<u8>, u32>;

/// `added` is `added_tokens_decoder`, from `tokenizer_config.json`.
pub(crate) fn as_tokenizer_json(path: &Path, added: &Map<String, Value>) -> Result<String, Error> {
    let text = read_text(path)?.ok_or_else(|| Error::load(path, "there is no such file"))?;
    document(&text, added).map_err(|cause| Error::load(path, cause))
}

fn document(text: &str, added: &Map<String, Value>) -> Result<String, String> {
    let ranks = ranks(text)?;
    let mut tokens: Vec<(&[u8], u32)> = ranks.iter().map(|(token, &rank)| (&token[..], rank)).collect();
    tokens.sort_unstable_by_key(|&(_, rank)| rank);
    if let Some([(_, rank), _]) = tokens.array_windows().find(|[a, b]| a.1 == b.1) {
        return Err(format!("two tokens have the rank {rank}"));
    }
    let spell = |bytes: &[u8]| bytes.iter().copied().map(letter_of).collect::<String>();
    let mut vocab: Map<String, Value> = tokens.iter().map(|&(token, rank)| (spell(token), rank.into())).collect();
    let merges = tokens.iter().filter_map(|(token, _)| Some(token.split_at(last_merge(token, &ranks)?)));
    let merges: Vec<[String; 2]> = merges.map(|(left, right)| [spell(left), spell(right)]).collect();

    let mut added_tokens = Vec::new();
    for (id, token) in added {
        let is_free = |id: &u32| tokens.binary_search_by_key(id, |&(_, rank)| rank).is_err();
        let (Some(id), Some(content)) = (id.parse().ok().filter(is_free), token["content"].as_str()) else {
            return Err(format!("the token {id} of added_tokens_decoder needs its content and an id that is free"));
        };
        vocab.insert(content.to_owned(), id.into());
        let flag = |name: &str| token[name] == true;
        added_tokens.push(json!({"id": id, "content": content, "special": flag("special"), "normalized": false,
            "single_word": flag("single_word"), "lstrip": flag("lstrip"), "rstrip": flag("rstrip")}));
    }

    let (mut template, mut special_tokens) = (Vec::new(), Map::new());
    for token in START {
        let id = vocab.get(token).ok_or(format!("added_tokens_decoder in tokenizer_config.json lacks {token}"))?;
        special_tokens.insert(token.into(), json!({"id": token, "ids": [id], "tokens": [token]}));
        template.push(json!({"SpecialToken": {"id": token, "type_id": 0}}));
    }
    template.push(json!({"Sequence": {"id": "A", "type_id": 0}}));
    let pair = [&template[..], &[json!({"Sequence": {"id": "B", "type_id": 1}})]].concat();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let words = json!({"type": "Split", "pattern": {"Regex": WORDS}, "behavior": "Isolated", "invert": false});
    let document = json!({
        "added_tokens": added_tokens,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, bytes]},
        "post_processor": {"type": "TemplateProcessing", "single": template, "pair": pair, "special_tokens": special_tokens},
        "decoder": bytes,
        "model": {"type": "BPE", "ignore_merges": true, "vocab": vocab, "merges": merges},
    });
    Ok(document.to_string())
}

fn ranks(text: &str) -> Result<Ranks, String> {
    let entry = |line: &str| {
        let (token, rank) = line.trim().split_once(' ')?;
        let token = BASE64_STANDARD.decode(token).ok().filter(|token| token.len() <= MAX_TOKEN_BYTES)?;
        Some((token, rank.trim().parse().ok()?))
    };
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    let entries = lines.map(|(line, number)| {
        entry(line)
            .ok_or_else(|| format!("line {number} is not a base64 token of up to {MAX_TOKEN_BYTES} bytes and its rank"))
    });
    let ranks: Ranks = entries.collect::<Result<_, _>>()?;
    match (0..=u8::MAX).find(|&byte| !ranks.contains_key(&[byte][..])) {
        Some(byte) => Err(format!("it has no token for the byte {byte:#04x}, so it may be truncated")),
        None => Ok(ranks),
    }
}

/// Where the two parts meet from which tiktoken makes `token`, if merging ever reaches it.
///
/// tiktoken always joins the neighbours whose union has the lowest rank. What happens inside a token does not depend on
/// the text around it, so this one merge for each token is all that BPE needs to agree with it.
fn last_merge(token: &[u8], ranks: &Ranks) -> Option<usize> {
    let mut cuts: Vec<usize> = (0..=token.len()).collect();
    let rank_at = |cuts: &[usize], part: usize| ranks.get(&token[cuts[part]..cuts[part + 2]]).copied();
    let mut unions: Vec<Option<u32>> = (0..token.len().checked_sub(1)?).map(|part| rank_at(&cuts, part)).collect();
    while unions.len() > 1 {
        let (_, part) = unions.iter().enumerate().filter_map(|(part, rank)| Some(((*rank)?, part))).min()?;
        cuts.remove(part + 1);
        unions.remove(part);
        for changed in part.saturating_sub(1)..unions.len().min(part + 1) {
            unions[changed] = rank_at(&cuts, changed);
        }
    }
    (cuts.len() == 3).then(|| cuts[1])
}
