//! The way from a draft to a generation. Every refusal happens here, before a reply's first byte.

use std::time::Instant;

use shardfleet_tokenizer::Input;

use crate::{
    Router,
    chat::Reading,
    detokenizer::Detokenizer,
    error::Error,
    generation::{Context, Generation},
    model::Model,
    request::{Bounds, Draft, Prompt},
};

/// Prompts as tokens.
#[derive(Default)]
struct Encoded {
    ids: Vec<Vec<u32>>,
    characters: usize,
    /// Present for a conversation, which is then the only prompt.
    reading: Option<Reading>,
}

impl Router {
    /// Starts a request. There must be a prompt.
    pub(crate) async fn generate(
        &self,
        model: Option<&str>,
        prompts: Vec<Prompt>,
        mut draft: Draft,
    ) -> Result<(Generation, Context), Error> {
        let (received, limits) = (Instant::now(), self.options().limits);
        let model = self.model(model)?;
        let fan = draft.fan(prompts.len(), &limits)?;
        // Taken before encoding and compiling, so that it bounds their queues too.
        let slot = self.take_slot(prompts.len() * fan.generated)?;
        let group = model.engine.accepting()?;
        let Encoded { ids, characters, reading } = encode(&model, draft.names.prompt, prompts).await?;

        let constraint = match &reading {
            Some(reading) => reading.constrain(draft.constraint.take(), limits.grammars),
            None => draft.constraint.take(),
        };
        let grammar = constraint.map(|constraint| constraint.grammar(limits.grammars)).transpose()?;
        model.defaults.fill(&mut draft.sampling);
        let hardware = format!("{}-{}", group.size, group.device);
        let requests = draft.validate(ids, fan, grammar, Bounds { group, limits, end_tokens: &model.end_tokens })?;
        if let Some(grammar) = &requests[0].rules.grammar {
            model.engine.prepare(requests[0].grammar_field, grammar).await?;
        }

        let prompts: Vec<_> = requests.iter().step_by(fan.generated).map(|each| each.tokens.prompt.clone()).collect();
        let prompt_tokens = prompts.iter().map(Vec::len).sum();
        let (name, tokenizer, queued) = (model.name.clone(), model.tokenizer.clone(), Instant::now());
        // The choices of a prompt arrive together, so the scheduler computes its full blocks once.
        let choices = requests.into_iter().map(|request| {
            let text = Detokenizer::new(&tokenizer, &request, &draft.stopping, reading.as_ref());
            (model.engine.submit(request), text)
        });
        let generation = Generation::new(choices.collect(), fan, prompt_tokens, slot);
        Ok((generation, Context { model: name, tokenizer, prompts, characters, hardware, received, queued }))
    }
}

async fn encode(model: &Model, field: &str, prompts: Vec<Prompt>) -> Result<Encoded, Error> {
    let mut all = Encoded::default();
    for prompt in prompts {
        let ids = match prompt {
            Prompt::Tokens(ids) => ids,
            Prompt::Text { text, add_special_tokens } => {
                all.characters += text.chars().count();
                model.encode(field, Input::Text { text, add_special_tokens }).await?.ids
            }
            Prompt::Chat(conversation) => {
                let (chat, tools) = conversation.for_template(&model.dialect);
                let encoded = model.encode(field, Input::Chat(chat)).await?;
                let rendered = encoded.rendered.unwrap_or_default();
                all.characters += rendered.chars().count();
                all.reading = Some(Reading::new(model.dialect.clone(), tools, &rendered));
                encoded.ids
            }
        };
        all.ids.push(ids);
    }
    Ok(all)
}
