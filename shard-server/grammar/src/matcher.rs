//! One sequence's place in its grammar.

use crate::{Error, brief};

#[derive(Clone)]
pub struct Matcher {
    inner: llguidance::Matcher,
    /// Also the id of the compiler's stand-in for an end token.
    vocab_size: usize,
    end_tokens: Vec<u32>,
    /// A step may already be in flight behind the one that sampled an end token.
    ended: bool,
}

impl Matcher {
    pub(crate) fn new(inner: llguidance::Matcher, vocab_size: usize, end_tokens: &[u32]) -> Self {
        Self { inner, vocab_size, end_tokens: end_tokens.to_vec(), ended: false }
    }

    /// Sets, in a mask of zeros, the bit of each token that may come next. There is at least one.
    pub fn write_mask(&mut self, mask: &mut [u32]) -> Result<(), Error> {
        let mut may_end = self.ended;
        if !self.ended {
            let mut allowed = self.inner.compute_mask_or_eos().map_err(|error| Error::Stuck(brief(error)))?;
            may_end = allowed.get(self.vocab_size);
            allowed.set(self.vocab_size, false);
            mask.copy_from_slice(&allowed.as_slice()[..mask.len()]);
        }
        if may_end {
            self.end_tokens.iter().for_each(|&token| mask[token as usize / 32] |= 1 << (token % 32));
        }
        if mask.iter().all(|&word| word == 0) {
            return Err(Error::Stuck("no token of the model continues or ends it".into()));
        }
        Ok(())
    }

    pub fn advance(&mut self, token: u32) -> Result<(), Error> {
        self.ended |= self.end_tokens.contains(&token);
        if self.ended { Ok(()) } else { self.inner.consume_token(token).map_err(|error| Error::Stuck(brief(error))) }
    }
}
