//! Incremental decoding. A token costs the same whatever came before it, since at most three bytes are ever held.

use std::{char::REPLACEMENT_CHARACTER, iter, sync::Arc};

use crate::vocabulary::Vocabulary;

/// Enough of a prompt to hold the start of any unfinished character.
const CONTEXT_TOKENS: usize = 4;

/// Turns a stream of ids into pieces of text that never split a character and that join to the whole decoding.
#[derive(Clone)]
pub struct DecodeStream {
    vocabulary: Arc<Vocabulary>,
    skip_special_tokens: bool,
    /// The start of a character that later tokens may complete.
    held: Vec<u8>,
    first: bool,
    spaces_to_drop: usize,
}

impl DecodeStream {
    pub(crate) fn new(vocabulary: Arc<Vocabulary>, context: &[u32], skip_special_tokens: bool) -> Self {
        let spaces_to_drop = vocabulary.spelling.leading_spaces;
        let mut decoder = Self { vocabulary, skip_special_tokens, held: Vec::new(), first: true, spaces_to_drop };
        let shown = context.iter().rev().filter(|&&id| !decoder.skips(id) && decoder.vocabulary.token(id).is_some());
        let tail: Vec<u32> = shown.take(CONTEXT_TOKENS + spaces_to_drop).copied().collect();
        for &id in tail.iter().rev() {
            decoder.push(id);
        }
        decoder
    }

    /// The text that `id` adds; empty while a character is incomplete.
    pub fn push(&mut self, id: u32) -> String {
        let Some(bytes) = self.vocabulary.bytes(id, self.first).filter(|_| !self.skips(id)) else {
            return String::new();
        };
        self.first = false;
        let dropped = bytes.iter().take(self.spaces_to_drop).take_while(|&&byte| byte == b' ').count();
        self.spaces_to_drop = if dropped == bytes.len() { self.spaces_to_drop - dropped } else { 0 };
        if let (true, Ok(text)) = (self.held.is_empty(), str::from_utf8(&bytes[dropped..])) {
            return text.to_owned();
        }
        self.held.extend_from_slice(&bytes[dropped..]);
        self.release(self.held.len() - unfinished_tail(&self.held))
    }

    /// What was held back: a replacement mark if the stream ended inside a character.
    pub fn finish(&mut self) -> String {
        self.release(self.held.len())
    }

    fn skips(&self, id: u32) -> bool {
        self.skip_special_tokens && self.vocabulary.is_special(id)
    }

    fn release(&mut self, count: usize) -> String {
        let most_marks = if self.vocabulary.spelling.marks_each_byte() { usize::MAX } else { 1 };
        let mut text = String::with_capacity(count);
        for chunk in self.held[..count].utf8_chunks() {
            text.push_str(chunk.valid());
            text.extend(iter::repeat_n(REPLACEMENT_CHARACTER, chunk.invalid().len().min(most_marks)));
        }
        self.held.drain(..count);
        text
    }
}

/// How many bytes at the end could still become a character.
fn unfinished_tail(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    if str::from_utf8(tail).is_err_and(|e| e.error_len().is_none()) { tail.len() } else { 0 }
}
