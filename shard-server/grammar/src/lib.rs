//! Structured output: JSON schemas, regular expressions and Lark grammars become token masks, by llguidance.
//!
//! A grammar is a stranger's program. It compiles on a thread of its own under limits of size, depth and time, and
//! each mask has a fixed allowance of work.

mod compiler;
mod matcher;

use std::{
    num::NonZeroUsize,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::Duration,
};

use lru::LruCache;
pub use matcher::Matcher;
use tokio::{
    sync::{Semaphore, oneshot},
    time::timeout,
};

use crate::compiler::Compiler;

/// Compiled grammars that are kept. One that has dropped out is compiled again when its sequence opens.
const CACHED: NonZeroUsize = NonZeroUsize::new(128).unwrap();
/// Compiling takes cores from the kernels.
const COMPILING_AT_ONCE: usize = 2;
const WAIT_TIME: Duration = Duration::from_secs(30);
const COMPILE_TIME: Duration = Duration::from_secs(5);
/// The compiler recurses over the grammar. Only the pages that it touches cost memory.
const COMPILER_STACK_BYTES: usize = 256 << 20;

/// The texts that a sequence may generate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Grammar {
    /// A JSON schema, as JSON.
    JsonSchema(String),
    /// A regular expression that the whole text matches.
    Regex(String),
    /// A grammar in llguidance's dialect of Lark.
    Lark(String),
}

/// Each message completes a sentence that starts with the name of a request's field.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("is not a usable grammar: {0}")]
    Invalid(String),
    #[error("took over {} s to compile: simplify it", COMPILE_TIME.as_secs())]
    TooSlow,
    #[error("waited {} s for other grammars to compile: retry shortly", WAIT_TIME.as_secs())]
    Busy,
    #[error("cannot be followed any further, so simplify it: {0}")]
    Stuck(String),
    #[error("cannot be used with this model: {0}")]
    Vocabulary(String),
}

/// The grammars of one model. Clones share everything.
#[derive(Clone)]
pub struct Grammars(Arc<Shared>);

struct Shared {
    dir: PathBuf,
    vocab_size: usize,
    /// Made for the first grammar, so that a server that gets none pays nothing.
    compiler: OnceLock<Result<Compiler, Error>>,
    /// Never advanced, only copied: what a mask costs must not depend on other requests.
    compiled: Mutex<LruCache<Grammar, llguidance::Matcher>>,
    compiling: Arc<Semaphore>,
}

impl Grammars {
    /// For the tokenizer in `dir`, and a model with `vocab_size` logits.
    pub fn new(dir: PathBuf, vocab_size: usize) -> Self {
        let (compiled, compiling) = (Mutex::new(LruCache::new(CACHED)), Arc::new(Semaphore::new(COMPILING_AT_ONCE)));
        Self(Arc::new(Shared { dir, vocab_size, compiler: OnceLock::new(), compiled, compiling }))
    }

    /// Checks `grammar`, and has it ready for [`Self::matcher`].
    pub async fn prepare(&self, grammar: Grammar) -> Result<(), Error> {
        if self.compiled().get(&grammar).is_some() {
            return Ok(());
        }
        let permit = timeout(WAIT_TIME, self.0.compiling.clone().acquire_owned()).await.map_err(|_| Error::Busy)?;
        // Reading the vocabulary is not this grammar's doing, so it is off the clock.
        let grammars = self.clone();
        let _ = tokio::task::spawn_blocking(move || _ = grammars.compiler()).await;
        let (grammars, (done, outcome)) = (self.clone(), oneshot::channel());
        // A compilation cannot be interrupted. One that is too slow keeps its permit until it ends.
        tokio::task::spawn_blocking(move || (done.send(grammars.compile(grammar).map(drop)).is_ok(), permit));
        timeout(COMPILE_TIME, outcome).await.ok().and_then(Result::ok).unwrap_or(Err(Error::TooSlow))
    }

    /// A matcher at the start of `grammar`, which allows `end_tokens` wherever the text may end.
    pub fn matcher(&self, grammar: &Grammar, end_tokens: &[u32]) -> Result<Matcher, Error> {
        let cached = self.compiled().get(grammar).map(llguidance::Matcher::deep_clone);
        let inner = cached.map_or_else(|| self.compile(grammar.clone()), Ok)?;
        Ok(Matcher::new(inner, self.0.vocab_size, end_tokens))
    }

    fn compile(&self, grammar: Grammar) -> Result<llguidance::Matcher, Error> {
        let compiler = self.compiler()?;
        let matcher = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("grammar".into()).stack_size(COMPILER_STACK_BYTES);
            let thread = thread.spawn_scoped(scope, || compiler.compile(&grammar)).map_err(|_| Error::Busy)?;
            thread.join().unwrap_or_else(|_| Err(Error::Invalid("the compiler failed on it".into())))
        })?;
        let copy = matcher.deep_clone();
        self.compiled().put(grammar, matcher);
        Ok(copy)
    }

    fn compiler(&self) -> Result<&Compiler, Error> {
        self.0.compiler.get_or_init(|| Compiler::load(&self.0.dir, self.0.vocab_size)).as_ref().map_err(Error::clone)
    }

    fn compiled(&self) -> MutexGuard<'_, LruCache<Grammar, llguidance::Matcher>> {
        self.0.compiled.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The start of one of llguidance's messages, which can quote a whole grammar or go on with a backtrace.
fn brief(error: impl ToString) -> String {
    const LENGTH: usize = 400;
    let text = error.to_string();
    text.split("<backtrace>").next().unwrap_or_default().trim().chars().take(LENGTH).collect()
}
