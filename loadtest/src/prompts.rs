//! Fresh prompts of an exact length, made without a tokenizer.

use std::time::Duration;

use rand::{Rng, SeedableRng, rngs::StdRng};
use serde::{Deserialize, Serialize};

use crate::conversations::Conversation;

/// Each of these is one token after a space, in the usual vocabularies. Counts are checked against the server's.
const WORDS: &str = "time year people way day man thing woman life child world school state family student group \
    country problem hand part place case week company system program question work government number night point \
    home water room mother area money story fact month lot right study book eye job word business issue side kind \
    head house service friend father power hour game line end member law car city community name team minute idea \
    body information back parent face level office door health person art war history party result change morning \
    reason research moment air teacher force education foot boy age policy process music market sense \
    plan interest death experience effect use class control care field development role effort rate heart \
    show leader light voice mind price report decision son view town road arm difference value building action \
    model season tax director position player record paper space ground form event matter center site \
    project activity star table need court oil situation cost industry figure street image phone data picture";

/// An encoder's tokenizer puts a token on either side of a text.
const MARKS: usize = 2;
/// The query of a pair to rerank. One more mark follows it.
const QUERY_WORDS: usize = 4;

/// What a model does, and so which route is driven.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    Generate,
    Embed,
    Classify,
    Rerank,
    Image,
}

/// What is absent is left to the server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ImageShape {
    /// Width and height.
    pub size: Option<(u32, u32)>,
    pub steps: Option<usize>,
}

impl std::fmt::Display for ImageShape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let size = self.size.map_or("the default size".into(), |(width, height)| format!("{width}x{height}"));
        write!(f, "images of {size} in {} steps", self.steps.map_or("the default".into(), |steps| steps.to_string()))
    }
}

/// Token counts, drawn evenly from a range that includes both ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lengths {
    pub least: usize,
    pub most: usize,
}

impl Lengths {
    pub fn exactly(tokens: usize) -> Self {
        Self { least: tokens, most: tokens }
    }
}

impl std::fmt::Display for Lengths {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.least == self.most { self.least.fmt(f) } else { write!(f, "{} to {}", self.least, self.most) }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Message {
    pub role: &'static str,
    pub content: String,
}

#[derive(Clone, Debug)]
pub enum Input {
    /// Words of one token each, so the server's count can be checked.
    Words(String),
    Chat(Vec<Message>),
}

/// One completion to ask for.
#[derive(Clone, Debug)]
pub struct Request {
    pub input: Input,
    pub output_tokens: usize,
}

/// One request to an encoder.
pub struct Texts {
    /// Empty unless they are to be reranked.
    pub query: String,
    pub texts: Vec<String>,
    /// For a server that gives no count of its own.
    pub tokens: usize,
}

/// The source of all randomness in a run.
pub struct Prompts<'a> {
    words: Vec<&'static str>,
    conversations: &'a [Conversation],
    rng: StdRng,
}

impl<'a> Prompts<'a> {
    pub fn new(seed: u64, conversations: &'a [Conversation]) -> Self {
        Self { words: WORDS.split_whitespace().collect(), conversations, rng: StdRng::seed_from_u64(seed) }
    }

    pub fn words(&mut self, count: usize) -> String {
        (0..count).flat_map(|_| [" ", self.words[self.rng.random_range(0..self.words.len())]]).collect()
    }

    pub fn length(&mut self, lengths: Lengths) -> usize {
        self.rng.random_range(lengths.least..=lengths.most)
    }

    pub fn request(&mut self, input_tokens: usize, output_tokens: usize) -> Request {
        Request { input: Input::Words(self.words(input_tokens)), output_tokens }
    }

    /// The lengths include what the tokenizer adds, so that the longest just fits a model of that limit.
    pub fn texts(&mut self, task: Task, lengths: Lengths, count: usize) -> Texts {
        let (query_words, added) =
            if task == Task::Rerank { (QUERY_WORDS, MARKS + QUERY_WORDS + 1) } else { (0, MARKS) };
        let mut request = Texts { query: self.words(query_words).trim().to_owned(), texts: Vec::new(), tokens: 0 };
        for _ in 0..count {
            let words = self.length(lengths).saturating_sub(added).max(1);
            request.texts.push(self.words(words).trim().to_owned());
            request.tokens += words + added;
        }
        request
    }

    /// Any conversation, and a tag to start it with, so that no cache holds it from an earlier replay.
    pub fn conversation(&mut self) -> (&'a Conversation, String) {
        let conversation = &self.conversations[self.rng.random_range(0..self.conversations.len())];
        (conversation, format!("({}) ", self.words(4).trim()))
    }

    /// When each arrival of a Poisson process is due, given that `count` of them come at just this rate.
    pub fn timetable(&mut self, count: usize, rate: f64) -> Vec<Duration> {
        let span = count as f64 / rate;
        let later = (1..count).map(|_| Duration::from_secs_f64(span * self.rng.random::<f64>()));
        let mut times: Vec<_> = std::iter::once(Duration::ZERO).chain(later).collect();
        times.sort_unstable();
        times
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_differ_unless_the_seed_is_the_same() {
        let mut prompts = Prompts::new(1, &[]);
        let first = prompts.words(20);
        assert_eq!(first.split_whitespace().count(), 20);
        assert_ne!(first, prompts.words(20));
        assert_eq!(first, Prompts::new(1, &[]).words(20));
    }

    #[test]
    fn texts_leave_room_for_what_the_tokenizer_adds() {
        let mut prompts = Prompts::new(3, &[]);
        for (task, marks) in [(Task::Embed, 2), (Task::Rerank, 3)] {
            let Texts { query, texts, tokens } = prompts.texts(task, Lengths { least: 8, most: 20 }, 500);
            let length = |text: &String| text.split(' ').count() + query.split_whitespace().count() + marks;
            assert_eq!((texts.iter().map(length).min(), texts.iter().map(length).max()), (Some(8), Some(20)));
            assert_eq!(texts.iter().map(length).sum::<usize>(), tokens);
        }
    }

    #[test]
    fn intervals_are_exponential() {
        let times = Prompts::new(2, &[]).timetable(20_001, 4.0);
        let waits: Vec<f64> = times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64()).collect();
        let mean = waits.iter().sum::<f64>() / 20_000.0;
        let above_mean = waits.iter().filter(|&&wait| wait > 0.25).count() as f64 / 20_000.0;
        assert!((mean - 0.25).abs() < 0.001, "{mean}");
        assert!((above_mean - (-1.0f64).exp()).abs() < 0.02, "{above_mean}");
    }
}
