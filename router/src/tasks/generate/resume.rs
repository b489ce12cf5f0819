//! Lets a stream go on at any router after its own has died.
//!
//! Nothing is stored. A reply is a function of its request and its [`ReplySeed`], so a router that is given both makes it
//! again, and leaves out the events that the client has. A resume token carries the seed and the place.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use prost::Message;

use super::{
    output::Chunk,
    reply_seed::{ReplySeed, digest},
};
use crate::{
    context::{RESUME_TOKEN_PREFIX, Resumable},
    error::Error,
};

/// A resume token, format 1. It is no secret and grants nothing: making a reply again costs what making it did.
#[derive(Clone, PartialEq, Message)]
struct Token {
    #[prost(bytes = "vec", tag = 1)]
    nonce: Vec<u8>,
    #[prost(uint64, tag = 2)]
    created: u64,
    #[prost(fixed32, tag = 3)]
    request: u32,
    #[prost(fixed32, tag = 4)]
    revision: u32,
    #[prost(fixed32, tag = 5)]
    arithmetic: u32,
    /// How many chunks there have been.
    #[prost(uint64, tag = 6)]
    chunks: u64,
    /// Which of the last chunk's events this is.
    #[prost(uint64, tag = 7)]
    event: u64,
    /// Of the tokens in those chunks.
    #[prost(fixed32, tag = 8)]
    output: u32,
    /// As first reported. A second run finds more in the cache, which is no saving to the client.
    #[prost(uint64, tag = 9)]
    cached_by_choice: u64,
    #[prost(uint64, tag = 10)]
    cached_in_usage: u64,
    /// Of the other fields and the caller's key.
    #[prost(fixed32, tag = 11)]
    seal: u32,
}

impl Token {
    fn sealed(self, owner: u64) -> Self {
        let unsealed = Self { seal: 0, ..self };
        Self { seal: digest(&[&owner.to_le_bytes(), &unsealed.encode_to_vec()]) as u32, ..unsealed }
    }

    fn read(text: &str, owner: u64) -> Result<(Self, ReplySeed), &'static str> {
        let parse = || {
            let token = Self::decode(&*URL_SAFE_NO_PAD.decode(text.strip_prefix(RESUME_TOKEN_PREFIX)?).ok()?).ok()?;
            let nonce = u128::from_le_bytes(token.nonce[..].try_into().ok()?);
            Some((ReplySeed { nonce, created: token.created }, token))
        };
        let (seed, token) = parse().ok_or("is not one that this server gave: send the last one whole, as it came")?;
        match token.clone().sealed(owner) == token {
            true => Ok((token, seed)),
            false => Err("was given to another API key, or has been changed: send it as it came, with the same key"),
        }
    }
}

/// Follows the chunks of a resumable stream, which must come in an order that does not depend on timing.
pub(crate) struct Resumption {
    pub(super) seed: ReplySeed,
    owner: u64,
    field: &'static str,
    now: Token,
    /// The last event that the client has.
    seen: Option<Token>,
}

impl Resumption {
    pub(super) fn new(Resumable { request, token, field }: &Resumable, owner: u64) -> Result<Self, Error> {
        let given = token.as_deref().map(|text| Token::read(text, owner)).transpose();
        let (seen, seed) = given.map_err(|problem| Error::invalid(*field, problem))?.unzip();
        let seed = seed.unwrap_or_else(ReplySeed::random);
        let (nonce, request) = (seed.nonce.to_le_bytes().into(), seed.check(request.as_ref()));
        if seen.as_ref().is_some_and(|seen| seen.request != request) {
            return Err(Error::invalid(*field, "belongs to another request: send the same body to the same route"));
        }
        let now = Token { nonce, created: seed.created, request, ..Token::default() };
        Ok(Self { seed, owner, field, now, seen })
    }

    /// Whether the stream began on the model with this `fingerprint`.
    pub(super) fn began_on(&self, fingerprint: &str) -> bool {
        self.seen.as_ref().is_some_and(|seen| seen.revision == self.seed.check(fingerprint.as_bytes()))
    }

    /// Whether its last tokens came from a replica with this `arithmetic`.
    pub(super) fn ran_with(&self, arithmetic: &str) -> bool {
        self.seen.as_ref().is_some_and(|seen| seen.arithmetic == self.seed.check(arithmetic.as_bytes()))
    }

    pub(super) fn bind_to(&mut self, fingerprint: &str) -> Result<(), Error> {
        self.now.revision = self.seed.check(fingerprint.as_bytes());
        if self.seen.is_none() || self.began_on(fingerprint) {
            return Ok(());
        }
        let problem = "belongs to a revision of the model that is not served now: send the request again without it";
        Err(Error::invalid(self.field, problem))
    }

    /// Moves on past `chunk`, and gives it the counts of cached tokens that the client was first told.
    /// It `opens_prompt` if it is of the first choice of its prompt.
    pub(super) fn advance(&mut self, chunk: &mut Chunk, opens_prompt: bool) -> Result<(), Error> {
        let now = &mut self.now;
        now.chunks += 1;
        for token in &chunk.tokens {
            now.output = digest(&[&now.output.to_le_bytes(), &token.id.to_le_bytes()]) as u32;
        }
        if let Some(group) = chunk.group.as_ref() {
            now.arithmetic = self.seed.check(group.arithmetic.as_bytes());
        }
        let repeated = self.seen.as_ref().filter(|seen| now.chunks <= seen.chunks);
        if chunk.first {
            now.cached_by_choice = repeated.map_or(chunk.cached_tokens as u64, |seen| seen.cached_by_choice);
        }
        let at_most_the_prompts = |count: u64| count.min(chunk.usage.prompt_tokens as u64) as usize;
        chunk.cached_tokens = at_most_the_prompts(now.cached_by_choice);
        if let Some(finish) = &mut chunk.finish {
            finish.cached_tokens = chunk.cached_tokens;
            now.cached_in_usage += if opens_prompt { chunk.cached_tokens as u64 } else { 0 };
        }
        match repeated {
            Some(seen) if (seen.chunks, seen.output) == (now.chunks, now.output) => {
                now.cached_in_usage = at_most_the_prompts(seen.cached_in_usage) as u64;
            }
            Some(seen) if seen.chunks == now.chunks || chunk.last => {
                return Err(Error::Failed(format!(
                    "the stream cannot be resumed: the reply came out differently, as it may on another kind of device \
                     or after an upgrade. Send the request again without `{}`",
                    self.field
                )));
            }
            _ => {}
        }
        chunk.usage.cached_tokens = at_most_the_prompts(now.cached_in_usage);
        Ok(())
    }

    /// The token for one of the last chunk's events, or `None` if the client has that event already.
    pub fn token(&self, event: usize) -> Option<String> {
        let place = (self.now.chunks, event as u64);
        self.seen.as_ref().is_none_or(|seen| place > (seen.chunks, seen.event)).then(|| {
            let token = Token { event: place.1, ..self.now.clone() }.sealed(self.owner);
            RESUME_TOKEN_PREFIX.to_owned() + &URL_SAFE_NO_PAD.encode(token.encode_to_vec())
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;
    use crate::tasks::generate::{Token as OutputToken, Usage};

    fn open(token: Option<&str>) -> Result<Resumption, Error> {
        Resumption::new(&Resumable::new("id", &[b"request"], token.map(String::from)), 7)
    }

    /// Two events for each token: their resume tokens, and the cached tokens that they report.
    fn events(mut resumption: Resumption, ids: &[u32], cached_tokens: usize) -> Result<Vec<(String, usize)>, Error> {
        let mut events = Vec::new();
        for (at, &id) in ids.iter().enumerate() {
            let mut chunk = Chunk {
                first: at == 0,
                last: at + 1 == ids.len(),
                tokens: vec![OutputToken { id, text: String::new(), logprob: 0.0, alternatives: Vec::new() }],
                cached_tokens,
                usage: Usage { prompt_tokens: 100, ..Usage::default() },
                ..Chunk::default()
            };
            resumption.advance(&mut chunk, true)?;
            events.extend((0..2).filter_map(|event| Some((resumption.token(event)?, chunk.cached_tokens))));
        }
        Ok(events)
    }

    proptest! {
        #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_token_gives_the_rest_unless_the_reply_has_changed(
            ids in prop::collection::vec(0..9u32, 2..20), cut: prop::sample::Index, changed: prop::sample::Index,
        ) {
            let whole = events(open(None)?, &ids, 16)?;
            let cut = cut.index(whole.len());
            let resumed = |ids: &[u32]| events(open(Some(&whole[cut].0))?, ids, 96);
            prop_assert_eq!(&resumed(&ids)?[..], &whole[cut + 1..]);

            let (mut other, changed) = (ids.clone(), changed.index(ids.len()));
            other[changed] += 1;
            prop_assert_eq!(resumed(&other).is_err(), changed <= cut / 2);
            prop_assert_eq!(resumed(&ids[..changed + 1]).is_err(), changed < cut / 2);
        }

        #[test]
        fn a_token_that_was_cut_or_changed_is_refused(at: prop::sample::Index, letter in "[a-zA-Z0-9]") {
            let mut token = open(None)?.token(0).unwrap();
            let at = at.index(token.len());
            prop_assert!(open(Some(&token[..at])).is_err());
            let is_same = token[at..=at] == letter;
            token.replace_range(at..=at, &letter);
            prop_assert_eq!(open(Some(&token)).is_ok(), is_same);
        }
    }
}
