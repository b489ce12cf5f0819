//! The fake shard's tower. An embedding depends on its placeholder's key, and exists only after the last stage.

use shardfleet_scheduler::{Limits, Placeholder, Request, Step, Token, Work};

/// The prompt as the model sees it.
pub fn embed(request: &Request) -> Vec<Token> {
    let mut tokens = request.prompt.clone();
    for placeholder in &request.placeholders {
        tokens.splice(placeholder.start..placeholder.end(), embeddings(placeholder));
    }
    tokens
}

fn embeddings(placeholder: &Placeholder) -> impl Iterator<Item = Token> {
    (1000 * (1 + Token::from(placeholder.key[0]))..).take(placeholder.len)
}

pub struct Tower {
    rows: Vec<Token>,
    /// With its next stage.
    under_way: Option<([u8; 32], usize)>,
    pub stages_run: usize,
}

impl Tower {
    pub fn new(limits: Limits) -> Self {
        Self { rows: vec![0; limits.embedding_rows], under_way: None, stages_run: 0 }
    }

    pub fn encode(&mut self, step: &Step, requests: &[&Request]) {
        for encoding in &step.encodings {
            let placeholder = &requests[encoding.request.0 as usize].placeholders[encoding.placeholder];
            let before = self.under_way.replace((placeholder.key, encoding.stages.end));
            assert!(encoding.stages.start == 0 || before == Some((placeholder.key, encoding.stages.start)));
            assert!(!encoding.stages.is_empty() && encoding.stages.end <= placeholder.stages);
            self.stages_run += encoding.stages.len();
            for (row, embedding) in
                self.rows[encoding.first_row..][..placeholder.len].iter_mut().zip(embeddings(placeholder))
            {
                *row = if encoding.stages.end == placeholder.stages { embedding } else { 0 };
            }
        }
    }

    /// Puts the embeddings that `work` names into its sequence.
    pub fn place(&self, work: &Work, request: &Request, tokens: &mut [Token]) {
        let (start, end) = (work.start, work.start + work.count);
        assert!(!request.placeholders.iter().any(|it| it.whole && it.start < end && end < it.end()));
        if work.open.is_some() {
            // What is right for the cached prefix, against which the blocks' contents then show.
            tokens.iter_mut().zip(embed(request)).take(start).for_each(|(token, embedded)| *token = embedded);
        }
        for embedded in &work.embedded {
            tokens[embedded.start..][..embedded.count]
                .copy_from_slice(&self.rows[embedded.first_row..][..embedded.count]);
        }
    }
}
