//! The way from an encoder's inputs to their rows.

use std::{sync::Arc, time::Instant};

use futures_util::{StreamExt, stream::FuturesUnordered};
use shardfleet_scheduler::{Request, STEPS_IN_FLIGHT};
use shardfleet_tokenizer::EncodedPassage;

use super::Inputs;
use crate::{
    Router,
    error::Error,
    guard::Caller,
    model::Model,
    replica::Flight,
    request::ValidRequest,
    start::{hardware, queued_too_long},
};

/// One item for each input, unless they have been ranked.
pub(crate) struct Answer<T> {
    pub items: Vec<T>,
    pub receipt: Receipt,
}

/// What an API needs, beside the items, to write a reply.
pub(crate) struct Receipt {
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

impl Router {
    /// A request takes one place among the open ones, however many inputs it has.
    pub(super) async fn run_encoder(&self, model: &Arc<Model>, inputs: Inputs) -> Result<Answer<Vec<f32>>, Error> {
        let (received, options, owner) = (Instant::now(), self.options(), Caller::current().owner);
        inputs.check(&options.limits)?;
        let group = model.accepting()?;
        let _slot = self.take_slot(model, 1)?;
        let characters = inputs.characters();
        let passages = inputs.encode(model, &group, &options.limits).await?;
        let tokens = passages.iter().map(|passage| passage.ids.len()).sum();
        self.accept(tokens).await?;

        let (queued, rules) = (Instant::now(), Arc::default());
        let request = |EncodedPassage { ids, second_segment, .. }| ValidRequest {
            group: group.clone(),
            tokens: Request { prompt: ids, owner, whole: true, ..Request::default() },
            second_segment,
            rules: Arc::clone(&rules),
            seed: 0,
            grammar_field: "",
        };
        // Enough to keep every replica busy. The rest go to whichever frees up, and later requests can pass them.
        let mut room = (STEPS_IN_FLIGHT + 1) * group.max_batch_prefill_tokens as usize * model.replicas().len().max(1);
        let mut items = vec![Vec::new(); passages.len()];
        let (mut waiting, mut flying) = (passages.into_iter().enumerate().peekable(), FuturesUnordered::new());
        let mut started = None;
        loop {
            while let Some((index, passage)) = waiting.next_if(|(_, passage)| passage.ids.len() <= room) {
                let length = passage.ids.len();
                room -= length;
                let mut flight = Flight::new(model.clone(), request(passage), None);
                flight.launch();
                let patience = options.max_queue_time.filter(|_| index == 0);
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
            started.get_or_insert(start);
            (items[index], room) = (row, room + length);
        }
        let (model, hardware) = (model.key.name.clone(), hardware(&group));
        let started = started.unwrap_or(queued);
        Ok(Answer { items, receipt: Receipt { model, tokens, characters, hardware, received, queued, started } })
    }
}
