//! The way from a draft to a generation. Every refusal happens here, before a reply's first byte.

use std::time::{Duration, Instant};

use shardfleet_proto::shard::Group;
use shardfleet_tokenizer::Input;

use crate::{
    Router,
    chat::Reading,
    detokenizer::Detokenizer,
    error::Error,
    generation::{Context, Generation},
    guard::Caller,
    model::Model,
    quota::Meter,
    replica::Flight,
    request::{Bounds, Draft, Prompt},
    task::Purpose,
    telemetry::Call,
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
        let (received, options, owner) = (Instant::now(), self.options(), Caller::current().owner);
        let (limits, call) = (options.limits, Call::current());
        call.begin(if matches!(prompts[..], [Prompt::Chat(_)]) { "chat" } else { "text_completion" });
        let model = self.model_for(model, Purpose::Generate)?;
        let fan = draft.fan(prompts.len(), &limits)?;
        let group = model.accepting()?;
        // Taken before encoding and compiling, so that it bounds their queues too.
        let slot = self.take_slot(&model, prompts.len() * fan.generated)?;
        let Encoded { ids, characters, reading } = encode(&model, draft.names.prompt, prompts).await?;

        let constraint = match &reading {
            Some(reading) => reading.constrain(draft.constraint.take(), limits.grammars),
            None => draft.constraint.take(),
        };
        let grammar = constraint.map(|constraint| constraint.grammar(limits.grammars)).transpose()?;
        model.defaults.fill(&mut draft.sampling);
        let hardware = hardware(&group);
        let cache_owner = if options.share_prefix_cache { 0 } else { owner };
        let bounds = Bounds { group, limits, end_tokens: &model.end_tokens, owner, cache_owner };
        let requests = draft.validate(ids, fan, grammar, bounds)?;
        let prompts: Vec<_> = requests.iter().step_by(fan.generated).map(|each| each.tokens.prompt.clone()).collect();
        let prompt_tokens = prompts.iter().map(Vec::len).sum();
        let meter = self.accept(prompt_tokens).await?;
        call.generates(&requests[0]);

        let (name, tokenizer) = (model.key.name.clone(), model.tokenizer.clone());
        let queue = async {
            let (prepared, queued) = (Flight::prepare(&model, &requests[0]).await?, Instant::now());
            let choice = |request| {
                let text = Detokenizer::new(&tokenizer, &request, &draft.stopping, reading.as_ref());
                (Flight::new(model.clone(), request, prepared.clone()), text)
            };
            let mut choices: Vec<_> = requests.into_iter().map(choice).collect();
            // The choices of a prompt arrive together, so the scheduler computes its full blocks once.
            choices.iter_mut().take(slot.places).for_each(|(flight, _)| flight.launch());
            if options.max_queue_time.is_some() {
                choices[0].0.start().await?;
            }
            Ok::<_, Error>((choices, queued))
        };
        let (choices, queued) = match options.max_queue_time {
            None => queue.await?,
            Some(most) => tokio::time::timeout(most, queue).await.map_err(|_| queued_too_long(most))??,
        };
        let generation = Generation::new(choices, fan, prompt_tokens, slot, meter);
        Ok((generation, Context { model: name, tokenizer, prompts, characters, hardware, received, queued }))
    }

    /// Charges the caller for a valid request, and records how that went: a 429 alone does not say which limit was met.
    pub(crate) async fn accept(&self, prompt_tokens: usize) -> Result<Option<Meter>, Error> {
        let call = Call::current();
        let meter = self.charge(prompt_tokens).await.inspect_err(|error| call.failed(error))?;
        call.accepted(prompt_tokens);
        Ok(meter)
    }
}

/// The shard count and the device, such as "1-cpu".
pub(crate) fn hardware(group: &Group) -> String {
    format!("{}-{}", group.size, group.device)
}

pub(crate) fn queued_too_long(most: Duration) -> Error {
    let seconds = most.as_secs_f32();
    Error::Unavailable(format!("the request did not start within {seconds} s: retry it, or raise --max-queue-time"))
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
