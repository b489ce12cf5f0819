//! Encoding for async callers: on blocking threads of this process, or in a tokenizer service.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use serde_json::Value;
use shardfleet_proto::{
    tokenizer::{EncodePassagesRequest, EncodeRequest, tokenizer_client::TokenizerClient},
    transport::{Address, Connection, Credentials, MAX_MESSAGE_BYTES},
};
use tokio::sync::Semaphore;
use tonic::{Code, Response, Status};

use crate::{Digests, Encoded, EncodedPassage, Error, Input, MAX_TOKENS, Passages, Tokenizer, wire};

/// Prompts up to this size take milliseconds. Larger ones queue apart, so that they never delay these.
pub const SMALL_BYTES: usize = 32 << 10;
/// Prompts waiting or running in one queue; more are refused.
const QUEUE_CAPACITY: usize = 4096;
const REMOTE_TIMEOUT: Duration = Duration::from_secs(60);

/// Encodes prompts without holding up the async threads. Clones share their limits.
#[derive(Clone)]
pub struct AsyncTokenizer(Arc<Kind>);

enum Kind {
    Local { tokenizer: Tokenizer, small: WorkQueue, large: WorkQueue },
    Remote(Box<Remote>),
}

impl AsyncTokenizer {
    pub fn local(tokenizer: Tokenizer) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // A large prompt can take seconds and tens of megabytes, so few run at once.
        let (small, large) = (WorkQueue::new(cores.max(2)), WorkQueue::new((cores / 4).clamp(1, 4)));
        Self(Arc::new(Kind::Local { tokenizer, small, large }))
    }

    /// Uses the service at `address`, which need not be up yet. Call it inside a Tokio runtime.
    ///
    /// While the service has another tokenizer than `own`, as it may during an update, `own` does the work.
    pub fn remote(address: &Address, credentials: &Credentials, model: &str, own: Tokenizer) -> Result<Self, Error> {
        let connection = address.connect_lazy_with(credentials).map_err(|e| Error::Unavailable(e.to_string()))?;
        let client = TokenizerClient::new(connection).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (address, model, digests) = (address.clone(), model.to_owned(), own.digests.as_deref().cloned());
        let remote = Remote { client, address, model, digests, own: Self::local(own), differs: AtomicBool::new(false) };
        Ok(Self(Arc::new(Kind::Remote(Box::new(remote)))))
    }

    pub fn is_remote(&self) -> bool {
        matches!(*self.0, Kind::Remote(_))
    }

    pub async fn encode(&self, input: Input) -> Result<Encoded, Error> {
        self.encode_within(input, MAX_TOKENS).await
    }

    /// See [`Tokenizer::encode_within`].
    pub async fn encode_within(&self, input: Input, most: usize) -> Result<Encoded, Error> {
        match &*self.0 {
            Kind::Local { tokenizer, small, large } => {
                let queue = if size(&input) <= SMALL_BYTES { small } else { large };
                let tokenizer = tokenizer.clone();
                queue.run(move || tokenizer.encode_within(&input, most)).await?
            }
            Kind::Remote(remote) => remote.encode(input, most).await,
        }
    }

    pub async fn encode_passages(&self, passages: Passages) -> Result<Vec<EncodedPassage>, Error> {
        match &*self.0 {
            Kind::Local { tokenizer, small, large } => {
                let queue =
                    if passages.texts.iter().map(String::len).sum::<usize>() <= SMALL_BYTES { small } else { large };
                let tokenizer = tokenizer.clone();
                queue.run(move || tokenizer.encode_passages(&passages)).await?
            }
            Kind::Remote(remote) => remote.encode_passages(passages).await,
        }
    }
}

/// A bounded first-come queue in front of a few blocking threads.
pub(crate) struct WorkQueue {
    places: Semaphore,
    threads: Arc<Semaphore>,
}

impl WorkQueue {
    pub fn new(threads: usize) -> Self {
        Self { places: Semaphore::new(QUEUE_CAPACITY), threads: Arc::new(Semaphore::new(threads)) }
    }

    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
        let full = |_| Error::Unavailable(format!("{QUEUE_CAPACITY} prompts are already waiting; try again"));
        let _place = self.places.try_acquire().map_err(full)?;
        let thread = self.threads.clone().acquire_owned().await.expect("the semaphore is never closed");
        let task = tokio::task::spawn_blocking(move || {
            // Held by the work, which goes on even if its caller leaves.
            let _thread = thread;
            work()
        });
        task.await.map_err(|e| Error::Encode(e.to_string()))
    }
}

/// Roughly the bytes of text that `input` will become.
fn size(input: &Input) -> usize {
    fn json_size(value: &Value) -> usize {
        match value {
            Value::String(text) => 4 + text.len(),
            Value::Array(items) => 4 + items.iter().map(json_size).sum::<usize>(),
            Value::Object(fields) => 4 + fields.iter().map(|(key, value)| key.len() + json_size(value)).sum::<usize>(),
            _ => 4,
        }
    }
    match input {
        Input::Text { text, .. } => text.len(),
        Input::Chat(chat) => {
            chat.messages.iter().chain(chat.tools.iter().flatten()).chain(chat.variables.values()).map(json_size).sum()
        }
    }
}

struct Remote {
    client: TokenizerClient<Connection>,
    address: Address,
    model: String,
    digests: Option<Digests>,
    own: AsyncTokenizer,
    /// Whether the service said last that it has another tokenizer.
    differs: AtomicBool,
}

impl Remote {
    async fn encode(&self, input: Input, most: usize) -> Result<Encoded, Error> {
        let is_chat = matches!(input, Input::Chat(_));
        let request =
            EncodeRequest { digests: self.digests.clone(), ..wire::request(&self.model, input.clone(), most) };
        let reply = self.call(request, |mut client, request| async move { client.encode(request).await }).await?;
        let Some(reply) = reply else { return Box::pin(self.own.encode_within(input, most)).await };
        Ok(Encoded { ids: reply.ids, rendered: is_chat.then_some(reply.rendered) })
    }

    async fn encode_passages(&self, passages: Passages) -> Result<Vec<EncodedPassage>, Error> {
        let count = passages.passages.len();
        let request = EncodePassagesRequest {
            model: self.model.clone(),
            passages: Some(passages.clone()),
            digests: self.digests.clone(),
        };
        let reply = self.call(request, |mut client, request| async move { client.encode_passages(request).await });
        let Some(reply) = reply.await? else { return Box::pin(self.own.encode_passages(passages)).await };
        let miscounted = || Error::Unavailable(format!("{} did not answer for each input", self.address));
        Some(reply.passages).filter(|passages| passages.len() == count).ok_or_else(miscounted)
    }

    /// Gives no reply if the service has another tokenizer.
    async fn call<Request: Clone, Reply, Pending: Future<Output = Result<Response<Reply>, Status>>>(
        &self,
        request: Request,
        send: impl Fn(TokenizerClient<Connection>, Request) -> Pending,
    ) -> Result<Option<Reply>, Error> {
        let call = async {
            match send(self.client.clone(), request.clone()).await {
                // After the service restarts, one call may still meet the dead connection.
                Err(status) if matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled) => {
                    send(self.client.clone(), request).await
                }
                outcome => outcome,
            }
        };
        let late = |_| Error::Unavailable(format!("{} did not answer in {REMOTE_TIMEOUT:?}", self.address));
        let outcome = tokio::time::timeout(REMOTE_TIMEOUT, call).await.map_err(late)?;
        match outcome {
            Ok(reply) => {
                self.differs.store(false, Relaxed);
                Ok(Some(reply.into_inner()))
            }
            Err(status) if status.code() == Code::FailedPrecondition => {
                if !self.differs.swap(true, Relaxed) {
                    let (address, cause) = (&self.address, status.message());
                    tracing::warn!(
                        model = self.model,
                        "not using the tokenizer at {address}: {cause}, so this router tokenizes"
                    );
                }
                Ok(None)
            }
            Err(status) => Err(wire::error(&status, &self.address)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn a_small_prompt_passes_while_every_thread_for_large_ones_is_busy() {
        let dir = tempfile::tempdir().unwrap();
        let file = r#"{"model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1}, "unk_token": "?"}}"#;
        std::fs::write(dir.path().join("tokenizer.json"), file).unwrap();
        let tokenizer = AsyncTokenizer::local(Tokenizer::load(dir.path()).unwrap());
        let Kind::Local { large, .. } = &*tokenizer.0 else { unreachable!() };
        let busy = large.threads.acquire_many(large.threads.available_permits() as u32).await.unwrap();

        let text = |length| Input::Text { text: "a".repeat(length), add_special_tokens: true };
        let mut huge = Box::pin(tokenizer.encode(text(SMALL_BYTES + 1)));
        tokio::select! {
            biased;
            _ = &mut huge => panic!("the large prompt should be waiting"),
            small = tokenizer.encode(text(1)) => assert_eq!(small.unwrap().ids, [1]),
        }
        assert_eq!(large.places.available_permits(), QUEUE_CAPACITY - 1);
        drop(busy);
        assert_eq!(huge.await.unwrap().ids, [0]);
    }

    #[tokio::test]
    async fn abandoned_work_keeps_its_thread_and_a_full_queue_refuses() {
        let queue = WorkQueue::new(1);
        let (release, wait) = mpsc::channel::<()>();
        let abandoned = tokio::time::timeout(Duration::from_millis(10), queue.run(move || wait.recv())).await;
        assert!(abandoned.is_err());
        assert_eq!(queue.threads.available_permits(), 0);
        drop(release);
        assert_eq!(queue.run(|| 7).await.unwrap(), 7);

        let _all = queue.places.try_acquire_many(QUEUE_CAPACITY as u32).unwrap();
        assert!(matches!(queue.run(|| ()).await, Err(Error::Unavailable(_))));
    }
}
