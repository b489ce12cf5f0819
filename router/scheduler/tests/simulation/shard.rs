//! A shard whose "model" hashes the KV that it reads through block tables, so that any wrong, stale or overwritten
//! block changes the output. It also checks each step against the limits.

use std::collections::{HashMap, HashSet};

use shardfleet_scheduler::{BlockId, Limits, Request, SeqId, Step, Token, Work};

use crate::{
    side_caches::SideCaches,
    tower::{Tower, embed},
};

pub const VOCABULARY: u32 = 24;

fn mix(state: u64, value: u64) -> u64 {
    (state ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29).wrapping_add(1)
}

/// Like real KV, an entry depends on its token and on all that came before.
fn entry(previous: Option<u64>, token: Token) -> u64 {
    mix(previous.unwrap_or(7), token.into())
}

fn attend(entries: impl Iterator<Item = u64>) -> u64 {
    entries.fold(0, mix)
}

fn sample(state: u64, prompt_length: usize) -> Token {
    (mix(state, prompt_length as u64) >> 32) as u32 % VOCABULARY
}

/// Tokens and prompt scores.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    pub tokens: Vec<Token>,
    pub scores: Vec<u64>,
    /// The guesses that follow a step's tokens.
    pub offer: Vec<Token>,
}

/// What a request gives with no scheduler and no paging.
pub fn alone(request: &Request) -> Output {
    let (mut kv, mut output) = (Vec::new(), Output::default());
    for token in embed(request) {
        if request.score_prompt && !kv.is_empty() {
            output.scores.push(attend(kv.iter().copied()));
        }
        kv.push(entry(kv.last().copied(), token));
    }
    while output.tokens.len() < request.max_tokens {
        let token = sample(attend(kv.iter().copied()), request.prompt.len());
        output.tokens.push(token);
        kv.push(entry(kv.last().copied(), token));
        if request.end_tokens.contains(&token) {
            break;
        }
    }
    output
}

/// Some of the true next tokens, of which one in four is spoilt.
fn guess(tokens: &[Token], prompt_length: usize, most: usize) -> Vec<Token> {
    let mut kv: Vec<u64> = Vec::new();
    tokens.iter().for_each(|&token| kv.push(entry(kv.last().copied(), token)));
    let count = (attend(kv.iter().copied()) >> 20) as usize % (most + 1);
    let next = |_| {
        let state = attend(kv.iter().copied());
        let token = (sample(state, prompt_length) + u32::from((state >> 8).is_multiple_of(4))) % VOCABULARY;
        kv.push(entry(kv.last().copied(), token));
        token
    };
    (0..count).map(next).collect()
}

struct Sequence {
    tokens: Vec<Token>,
    opened_length: usize,
    prompt_length: usize,
    table: Vec<BlockId>,
    computed: usize,
    /// The most tokens that a work item has needed blocks for.
    reached: usize,
}

impl Sequence {
    fn slot(&self, position: usize, block_size: usize) -> usize {
        self.table[position / block_size].0 as usize * block_size + position % block_size
    }
}

pub struct Shard {
    limits: Limits,
    kv: Vec<u64>,
    sequences: HashMap<SeqId, Sequence>,
    side: SideCaches,
    pub tower: Tower,
    /// The longest offer.
    pub speculate: usize,
}

impl Shard {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            kv: vec![0; limits.num_blocks * limits.block_size],
            sequences: HashMap::new(),
            side: SideCaches::new(limits),
            tower: Tower::new(limits),
            speculate: 0,
        }
    }

    pub fn open_sequences(&self) -> usize {
        self.sequences.len()
    }

    /// The distinct blocks in the tables of open sequences.
    pub fn blocks_held(&self) -> usize {
        self.sequences.values().flat_map(|sequence| &sequence.table).collect::<HashSet<_>>().len()
    }

    /// The output of each work item.
    pub fn run(&mut self, step: &Step, requests: &[&Request]) -> Vec<Output> {
        self.tower.encode(step, requests);
        for id in &step.release {
            assert!(self.sequences.remove(id).is_some(), "{id:?} is not open");
        }
        let distinct: HashSet<_> = step.work.iter().map(|work| work.sequence).collect();
        assert_eq!(distinct.len(), step.work.len(), "a sequence appears twice");
        let mut written = HashSet::new();
        let prefill: usize =
            step.work.iter().map(|work| self.write(work, requests[work.request.0 as usize], &mut written)).sum();
        assert!(prefill <= self.limits.max_prefill_tokens);
        assert!(self.sequences.len() <= self.limits.max_sequences);
        let entries = |work: &Work| {
            let tokens = self.sequences[&work.sequence].tokens[..work.start + work.count].iter().chain(&work.draft);
            tokens.scan(None, |last, &token| Some(*last.insert(entry(*last, token)))).collect()
        };
        self.side.run(step, &step.work.iter().map(entries).collect::<Vec<_>>());
        step.work.iter().map(|work| self.read(work)).collect()
    }

    /// Returns how many of the tokens count against the prefill budget.
    fn write(&mut self, work: &Work, request: &Request, written: &mut HashSet<usize>) -> usize {
        if let Some(open) = &work.open {
            let sequence = Sequence {
                tokens: open.tokens.clone(),
                opened_length: open.tokens.len(),
                prompt_length: open.prompt_length,
                table: Vec::new(),
                computed: work.start,
                reached: 0,
            };
            assert!(self.sequences.insert(work.sequence, sequence).is_none());
        }
        let sequence = self.sequences.get_mut(&work.sequence).expect("the sequence is open");
        self.tower.place(work, request, &mut sequence.tokens);
        sequence.table.extend(&work.new_blocks);
        sequence.reached = sequence.reached.max(sequence.tokens.len() + work.draft.len());
        assert_eq!(sequence.table.len(), sequence.reached.div_ceil(self.limits.block_size));
        assert!(work.count > 0 && work.start == sequence.computed);
        sequence.computed += work.count;
        let mut previous = sequence.tokens[..work.start].iter().fold(None, |last, &token| Some(entry(last, token)));
        for (position, &token) in
            (work.start..).zip(sequence.tokens[work.start..sequence.computed].iter().chain(&work.draft))
        {
            let slot = sequence.slot(position, self.limits.block_size);
            assert!(written.insert(slot), "two sequences write one slot");
            self.kv[slot] = entry(previous, token);
            previous = Some(self.kv[slot]);
        }
        work.count + work.draft.len() - usize::from(work.start >= sequence.opened_length)
    }

    fn read(&mut self, work: &Work) -> Output {
        let sequence = self.sequences.get_mut(&work.sequence).expect("the sequence is open");
        let state = |length| attend((0..length).map(|at| self.kv[sequence.slot(at, self.limits.block_size)]));
        let mut output = Output::default();
        if !work.scores.is_empty() {
            output.scores = (work.start + 1..sequence.prompt_length).take(work.count).map(state).collect();
        }
        if work.sample {
            assert_eq!(sequence.computed, sequence.tokens.len());
            let tokens = (sequence.computed..).map(|length| sample(state(length), sequence.prompt_length));
            let accepted = work.draft.iter().zip(tokens.clone()).take_while(|(guess, token)| *guess == token).count();
            output.tokens.extend(tokens.take(accepted + 1));
            assert!(sequence.tokens.len() + work.draft.len() < self.limits.max_total_tokens);
            sequence.computed += if work.state.is_some() { 0 } else { accepted };
            sequence.tokens.extend(&output.tokens);
            output.offer = guess(&sequence.tokens, sequence.prompt_length, self.speculate);
            assert!(sequence.tokens.len() <= self.limits.max_total_tokens);
        }
        output
    }
}
