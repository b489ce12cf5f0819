//! Generating text. Every refusal happens in [`start`], before a reply's first byte.
//!
//! `params` validates the request, and `cost` sizes it. Each of its choices runs as a sequence of its own, `detokenizer`
//! turns that one's tokens into `output`, and `generation` gathers them all. `resume` lets a stream go on at another router.

mod cost;
mod detokenizer;
mod generation;
mod output;
mod params;
mod reply_seed;
mod resume;
mod thinking;

use std::{sync::Arc, time::Instant};

pub(crate) use cost::{Echo, rendered_bytes};
use detokenizer::Detokenizer;
pub(crate) use generation::Generation;
pub(crate) use output::{Chunk, Finish, GenerationInfo, Reason, Stop, Token, Usage};
use params::{Bounds, Prompts, Validated};
pub(crate) use params::{Choices, FieldNames, GenerateParams, Scoring, Stopping, TextRules};
pub(crate) use reply_seed::ReplySeed;
pub(crate) use resume::Resumption;
use shardfleet_tokenizer::Input;

use super::{
    Tasks, hardware,
    pictures::{self, Opened},
    prompt::{Prompt, TokenLimit, check_length, render, tokenize},
    queued_too_long, refund_if_refused,
};
use crate::{
    catalog::{Model, Purpose},
    chat::{ReplyFormat, UNREAD_CALLS},
    context::RequestContext,
    error::Error,
    replica::Flight,
    sequence::{Adapter, Group, SequenceSpec},
};

#[derive(Default)]
struct Tokenized {
    prompts: Prompts,
    characters: usize,
    /// Present for a conversation, which is then the only prompt.
    reply_format: Option<ReplyFormat>,
    pictures: Vec<Opened>,
}

impl Tokenized {
    fn count(&mut self, text: &str) {
        self.characters += text.chars().count();
        self.prompts.bytes += text.len();
    }
}

/// Starts a request. There must be a prompt.
pub(crate) async fn start(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    prompts: Vec<Prompt>,
    mut params: GenerateParams,
) -> Result<(Generation, GenerationInfo), Error> {
    let (received, limits, RequestContext { caller, record, memory, .. }) = (Instant::now(), tasks.limits, context);
    record.begin(if matches!(prompts[..], [Prompt::Chat(_)]) { "chat" } else { "text_completion" });
    let (model, adapter) = tasks.catalog.find_with_adapter(model, Purpose::Generate, record)?;
    let counts = params.choice_counts(prompts.len(), &limits)?;
    let resumable = context.resumable.as_deref().filter(|it| params.choices.streamed || it.token.is_some());
    if resumable.is_some_and(|it| it.token.is_some()) {
        record.resumes();
    }
    let mut resumption = resumable.map(|it| Resumption::new(it, caller.owner).map(Box::new)).transpose()?;
    let began_on = resumption.as_ref().and_then(|it| revision_to_resume(tasks, &model, adapter.as_deref(), it));
    let model = began_on.unwrap_or(model);
    let group = model.accepting()?;
    let fingerprint = fingerprint(&model, &group, adapter.as_deref());
    resumption.iter_mut().try_for_each(|it| it.bind_to(&fingerprint))?;
    let reply_seed = resumption.as_ref().map_or_else(ReplySeed::random, |it| it.seed);
    // Within 53 bits, so that a JavaScript client can send the reported seed back.
    params.sampling.seed.get_or_insert(reply_seed.draw("seed", 0) as u64 >> 11);
    if let Some(Adapter { rank, .. }) = adapter.as_deref().filter(|adapter| adapter.rank > group.max_adapter_rank) {
        let fix = format!("start them with --enable-lora --max-lora-rank {rank}");
        return Err(Error::Unavailable(format!("the shards have no slot that takes the adapter: {fix}")));
    }
    // Taken before tokenizing and compiling, so that it bounds their queues too.
    let permit = tasks.admission.admit(caller, &model, prompts.len() * counts.generated)?;
    let fitting = params.truncate.is_none().then_some(&*group);
    let Tokenized { prompts, characters, reply_format, pictures } =
        tokenize_all(tasks, context, &model, params.names.prompt, prompts, fitting).await?;
    let uncut = prompts.ids[0].len();

    let constraint = match &reply_format {
        Some(format) => format.constrain(params.constraint.take(), limits.grammars)?,
        None => params.constraint.take(),
    };
    context.warn("x-shardfleet-skipped-keywords", constraint.iter().flat_map(|constraint| &constraint.skipped));
    context.warn("x-shardfleet-warning", reply_format.iter().filter(|it| it.may_miss_calls()).map(|_| UNREAD_CALLS));
    let grammar = constraint.map(|constraint| constraint.grammar(limits.grammars)).transpose()?;
    model.defaults.fill(&mut params.sampling);
    if let Some(most) = model.defaults.max_new_tokens {
        params.stopping.limit_to(most.get());
    }
    let (owner, cache_owner) = (caller.owner, if tasks.share_prefix_cache { 0 } else { caller.owner });
    // A salt that no other request has keeps the cache for this one's own choices and preemptions.
    let cache_owner = if limits.prefix_cache { cache_owner } else { rand::random() };
    let bounds = Bounds { group: &group, limits, end_tokens: &model.end_tokens, owner, cache_owner, memory };
    let Validated { sequences, temperature, top_p, held_bytes, score_limit } =
        params.validate(prompts, counts, grammar.clone(), bounds)?;
    let prompts = sequences.iter().step_by(counts.generated).map(|(spec, _)| spec.scheduling.request.prompt.clone());
    let prompts: Vec<_> = prompts.collect();
    let prompt_tokens = prompts.iter().map(Vec::len).sum();
    let mut charge = tasks.accept(context, prompt_tokens).await?;
    record.generates(sequences[0].0.scheduling.request.max_tokens, temperature, top_p);
    let (cut, salt) = (uncut - prompts[0].len(), &sequences[0].0.scheduling.request.cache_salt);
    let tiles = pictures::prepare(&tasks.pictures, pictures, cut, salt, &group).await;
    let tiles = refund_if_refused(context, &mut charge, tiles).await?;

    let name = adapter.as_ref().map_or(&model.key.name, |adapter| &adapter.name).clone();
    let tokenizer = model.tokenizer.clone();
    let decoded = |(index, (spec, seed)): (usize, (SequenceSpec, u64))| {
        let (request, seed) = (&spec.scheduling.request, (temperature > 0.0).then_some(seed));
        let id_seed = reply_seed.draw("call", index);
        let text = Detokenizer::new(&tokenizer, request, seed, id_seed, &params.stopping, reply_format.as_ref());
        (spec.with_adapter(adapter.as_ref()).with_tiles(&tiles), text)
    };
    let sequences: Vec<_> = sequences.into_iter().enumerate().map(decoded).collect();
    drop((params, reply_format));
    memory.resize(held_bytes);
    let like = resumption.as_ref().and_then(|it| model.replicas.group_where(|group| it.ran_with(&group.arithmetic)));
    let queue = async {
        let scheduling = &sequences[0].0.scheduling;
        let prepared = match grammar {
            Some(grammar) => Some(Flight::prepare(&model.replicas, scheduling, like.as_deref(), grammar).await?),
            None => None,
        };
        let queued = Instant::now();
        let flight = |spec| Flight::new(model.replicas.clone(), spec, prepared.as_ref(), record.clone());
        let choice = |(spec, text)| (flight(spec).computing_like(like.clone()), text);
        let mut choices: Vec<_> = sequences.into_iter().map(choice).collect();
        // The choices of a prompt arrive together, so the scheduler computes its full blocks once.
        choices.iter_mut().take(permit.places).for_each(|(flight, _)| flight.launch());
        if tasks.max_queue_time.is_some() {
            choices[0].0.start().await?;
        }
        Ok::<_, Error>((choices, queued))
    };
    let queued = match tasks.max_queue_time {
        None => queue.await,
        Some(most) => tokio::time::timeout(most, queue).await.unwrap_or_else(|_| Err(queued_too_long(most))),
    };
    let (choices, queued) = refund_if_refused(context, &mut charge, queued).await?;
    let generation =
        Generation::new(choices, counts, prompt_tokens, (permit, charge), score_limit, record.clone(), resumption);
    let (model, seed, hardware) = (name, reply_seed, hardware(&group));
    Ok((
        generation,
        GenerationInfo { model, fingerprint, seed, tokenizer, prompts, characters, hardware, received, queued },
    ))
}

fn fingerprint(model: &Model, group: &Group, adapter: Option<&Adapter>) -> String {
    let mut fingerprint = model.prompts.fingerprint(group);
    fingerprint.extend(adapter.map(|adapter| format!("+{:.16}", adapter.digest)));
    fingerprint
}

/// During an update one name has several revisions, and a stream must go on with the one that it began on.
fn revision_to_resume(
    tasks: &Tasks,
    model: &Model,
    adapter: Option<&Adapter>,
    resumption: &Resumption,
) -> Option<Arc<Model>> {
    let mut revisions = tasks.catalog.models().into_iter().filter(|other| other.key.name == model.key.name);
    revisions.find(|it| it.accepting().is_ok_and(|group| resumption.began_on(&fingerprint(it, &group, adapter))))
}

/// Stops at the first prompt that is too long for the group that it must be `fitting`. That is absent if prompts are to
/// be cut.
async fn tokenize_all(
    tasks: &Tasks,
    context: &RequestContext,
    model: &Model,
    field: &str,
    prompts: Vec<Prompt>,
    fitting: Option<&Group>,
) -> Result<Tokenized, Error> {
    let (mut all, mut tokens) = (Tokenized::default(), 0);
    for prompt in prompts {
        let limit = fitting.map_or(TokenLimit::After(tokens), TokenLimit::Prompt);
        let ids = match prompt {
            Prompt::Tokens(ids) => ids,
            Prompt::Text { text, add_special_tokens } => {
                all.count(&text);
                tokenize(model, &context.record, field, Input::Text { text, add_special_tokens }, limit).await?.ids
            }
            Prompt::Chat(conversation) => {
                let (encoded, format, pictures) = render(tasks, context, model, field, conversation, limit).await?;
                (all.prompts.tiles, all.pictures) = (pictures.iter().flat_map(Opened::spans).collect(), pictures);
                all.count(&encoded.rendered.unwrap_or_default());
                all.prompts.tool_bytes = all.reply_format.insert(format).bytes();
                encoded.ids
            }
        };
        fitting.map(|group| check_length(field, ids.len(), group)).transpose()?;
        tokens += ids.len();
        all.prompts.ids.push(ids);
    }
    Ok(all)
}
