//! The way from an encoder's inputs to their rows.

use std::{sync::Arc, time::Instant};

use futures_util::{StreamExt, stream::FuturesUnordered};
use shardfleet_proto::shard::TokenOutput;
use shardfleet_scheduler::{Request, STEPS_IN_FLIGHT};
use shardfleet_tokenizer::EncodedPassage;

use super::inputs::Inputs;
use crate::{
    catalog::Model,
    context::RequestContext,
    error::Error,
    replica::Flight,
    sequence::{Group, Payload, SequenceSpec},
    tasks::{Tasks, hardware, queued_too_long, refund_if_refused},
};

/// One item for each input, unless they have been ranked.
pub(crate) struct EncodeOutput<T> {
    pub items: Vec<T>,
    pub info: EncodeInfo,
}

impl<T> EncodeOutput<T> {
    pub fn map<U>(self, change: impl FnMut(T) -> U) -> EncodeOutput<U> {
        EncodeOutput { items: self.items.into_iter().map(change).collect(), info: self.info }
    }
}

/// What the shards made of one input.
#[derive(Clone, Default)]
pub(super) struct Row {
    /// The input, if the values are about single tokens.
    pub ids: Vec<u32>,
    pub values: Vec<f32>,
}

/// What an API needs, beside the items, to write a reply.
pub(crate) struct EncodeInfo {
    pub model: String,
    pub tokens: usize,
    pub characters: usize,
    /// The shard count and the device, such as "1-cpu".
    pub hardware: String,
    pub received: Instant,
    pub queued: Instant,
    /// When its first input left the queue.
    pub started: Instant,
}

/// A request takes one place among the open ones, however many inputs it has. `check` may refuse the ids of one.
pub(super) async fn run(
    tasks: &Tasks,
    context: &RequestContext,
    model: &Arc<Model>,
    inputs: Inputs,
    asked: Option<TokenOutput>,
    check: impl Fn(usize, &[u32]) -> Result<(), Error>,
) -> Result<EncodeOutput<Row>, Error> {
    let received = Instant::now();
    inputs.check(&tasks.limits)?;
    let group = model.accepting()?;
    let _permit = tasks.admission.admit(&context.caller, model, 1)?;
    let characters = inputs.characters();
    let passages = inputs.tokenize(model, &context.record, &group, &tasks.limits).await?;
    let tokens: usize = passages.iter().map(|passage| passage.ids.len()).sum();
    passages.iter().enumerate().try_for_each(|(index, passage)| check(index, &passage.ids))?;
    let values: usize = passages.iter().map(|passage| row_length(asked.as_ref(), &passage.ids, &group)).sum();
    context.memory.try_grow((tokens + values) * size_of::<f32>())?;
    let mut charge = tasks.accept(context, tokens).await?;

    let queued = Instant::now();
    let rows = compute(tasks, context, model, &group, passages, asked).await;
    let (items, started) = refund_if_refused(context, &mut charge, rows).await?;
    let (model, hardware, started) = (model.key.name.clone(), hardware(&group), started.unwrap_or(queued));
    Ok(EncodeOutput { items, info: EncodeInfo { model, tokens, characters, hardware, received, queued, started } })
}

pub(super) fn accept_all(_: usize, _: &[u32]) -> Result<(), Error> {
    Ok(())
}

fn row_length(asked: Option<&TokenOutput>, ids: &[u32], group: &Group) -> usize {
    match asked {
        None => group.row_width as usize,
        Some(TokenOutput { mask_token: None, .. }) => ids.len() * group.row_width as usize,
        Some(TokenOutput { mask_token: Some(mask), top_k, .. }) => {
            1 + 2 * *top_k as usize * ids.iter().filter(|&id| id == mask).count()
        }
    }
}

/// A row for each passage, and when the first left the queue.
async fn compute(
    tasks: &Tasks,
    context: &RequestContext,
    model: &Model,
    group: &Group,
    passages: Vec<EncodedPassage>,
    asked: Option<TokenOutput>,
) -> Result<(Vec<Row>, Option<Instant>), Error> {
    let owner = context.caller.owner;
    let spec = |EncodedPassage { ids, second_segment, .. }| {
        let request = Request { prompt: ids, owner, whole: true, ..Request::default() };
        SequenceSpec::new(group, request, Payload::encode(second_segment, asked.clone()))
    };
    // Enough to keep every replica busy. The rest go to whichever frees up, and later requests can pass them.
    let mut room = (STEPS_IN_FLIGHT + 1) * group.max_batch_prefill_tokens as usize * model.replicas.all().len().max(1);
    let mut items = vec![Row::default(); passages.len()];
    let (mut waiting, mut flying) = (passages.into_iter().enumerate().peekable(), FuturesUnordered::new());
    let mut started = None;
    loop {
        while let Some((index, passage)) = waiting.next_if(|(_, passage)| passage.ids.len() <= room) {
            let length = passage.ids.len();
            room -= length;
            items[index].ids.extend(asked.iter().flat_map(|_| &passage.ids));
            let mut flight = Flight::new(model.replicas.clone(), spec(passage), None, context.record.clone());
            flight.launch();
            let patience = tasks.max_queue_time.filter(|_| index == 0);
            flying.push(async move {
                if let Some(most) = patience {
                    tokio::time::timeout(most, flight.start()).await.map_err(|_| queued_too_long(most))??;
                }
                Ok::<_, Error>((index, length, flight.next().await?.row, flight.started()))
            });
        }
        let Some((index, length, row, start)) = flying.next().await.transpose()? else { break };
        if !row.iter().all(|value| value.is_finite()) {
            let cause = "the model gave a value that is not finite: check its weights, or try another --dtype";
            return Err(Error::Failed(cause.into()));
        }
        if row.len() != row_length(asked.as_ref(), &items[index].ids, group) {
            return Err(Error::Unavailable("the shards give nothing for single tokens: update them".into()));
        }
        started.get_or_insert(start);
        (items[index].values, room) = (row, room + length);
    }
    Ok((items, started))
}
