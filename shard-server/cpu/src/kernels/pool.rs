//! A persistent thread pool for loops that last microseconds.
//!
//! Each thread owns a contiguous run of a loop's tasks, so that it reads weights as one stream, and then steals from
//! the far end of the others' runs. A loop waits for tasks, never for threads: one that the system has put aside to
//! run the router delays at most the task in its hands.

use std::{
    marker::PhantomData,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering::*},
    },
    thread::{self, JoinHandle},
};

use shardfleet_backend::{Error, Result};

use crate::{placement, spin};

type Job<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// Keeps a contended value off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

/// The tasks that a thread has left, as `end << 32 | next`.
#[derive(Default)]
struct Run(AtomicU64);

impl Run {
    fn set(&self, tasks: Range<usize>) {
        self.0.store((tasks.end as u64) << 32 | tasks.start as u64, SeqCst);
    }

    fn has_tasks(state: u64) -> bool {
        (state as u32) < (state >> 32) as u32
    }

    fn take_first(&self) -> Option<usize> {
        let before = self.0.fetch_update(Acquire, Relaxed, |state| Self::has_tasks(state).then(|| state + 1));
        before.ok().map(|state| state as u32 as usize)
    }

    fn take_last(&self) -> Option<usize> {
        let before = self.0.fetch_update(Acquire, Relaxed, |state| Self::has_tasks(state).then(|| state - (1 << 32)));
        before.ok().map(|state| (state >> 32) as usize - 1)
    }
}

struct Shared {
    runs: Vec<CachePadded<Run>>,
    /// Points to a `Job` on the stack of `Pool::run`.
    job: CachePadded<AtomicPtr<()>>,
    unfinished: CachePadded<AtomicUsize>,
    sleepers: AtomicUsize,
    closing: AtomicBool,
}

impl Shared {
    fn work(&self, thread: usize) {
        let _guard = AbortOnPanic;
        let mut finished = 0;
        let mut execute = |task| {
            // SAFETY: `Pool::run` stores the job before it offers a task, and does not return until each task taken
            // is counted as finished, which this one is not yet.
            let job = unsafe { *self.job.0.load(Relaxed).cast::<Job<'_>>() };
            job(task, thread);
            finished += 1;
        };
        while let Some(task) = self.runs[thread].0.take_first() {
            execute(task);
        }
        for other in (thread + 1..self.runs.len()).chain(0..thread) {
            while let Some(task) = self.runs[other].0.take_last() {
                execute(task);
            }
        }
        if finished > 0 {
            self.unfinished.0.fetch_sub(finished, Release);
        }
    }

    fn serve(&self, thread: usize) {
        let wanted = || Run::has_tasks(self.runs[thread].0.0.load(SeqCst)) || self.closing.load(SeqCst);
        while !self.closing.load(SeqCst) {
            if !spin::briefly(wanted) {
                self.sleepers.fetch_add(1, SeqCst);
                if !wanted() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
            self.work(thread);
        }
    }
}

/// Unwinding from a task would free a job that other threads are running, or leave a loop waiting for ever.
struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            std::process::abort();
        }
    }
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// A pool of `threads`, of which the caller of `run` is one.
    pub fn new(threads: usize) -> Result<Self> {
        let shared = Arc::new(Shared {
            runs: (0..threads.max(1)).map(|_| CachePadded::default()).collect(),
            job: CachePadded::default(),
            unfinished: CachePadded::default(),
            sleepers: AtomicUsize::new(0),
            closing: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new() };
        // The caller stays free, since the threads that it starts would inherit its place. One core is left for it.
        let mut cores = placement::cores_for(threads).into_iter().skip(1);
        for thread in 1..threads {
            let (shared, core) = (pool.shared.clone(), cores.next());
            let worker = thread::Builder::new().name(format!("kernel-{thread}")).spawn(move || {
                core.iter().for_each(|cpus| placement::keep_to(cpus));
                shared.serve(thread);
            });
            pool.workers
                .push(worker.map_err(|e| Error::Device(format!("cannot start a thread ({e}): lower --threads")))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.runs.len()
    }

    /// Calls `job(task, thread)` once for each task. No two calls with one `thread` overlap.
    pub fn run(&mut self, tasks: usize, job: impl Fn(usize, usize) + Sync) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| job(task, 0));
        }
        assert!(u32::try_from(tasks).is_ok());
        let shared = &*self.shared;
        let job: Job<'_> = &job;
        shared.job.0.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(tasks, Relaxed);
        let boundary = |thread: usize| (tasks * thread).div_ceil(shared.runs.len());
        for (thread, run) in shared.runs.iter().enumerate().rev() {
            run.0.set(boundary(thread)..boundary(thread + 1));
        }
        if shared.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        shared.work(0);
        while !spin::briefly(|| shared.unfinished.0.load(Acquire) == 0) {}
    }

    /// Calls `job` on runs of `0..rows`, each long enough to be worth another thread's attention.
    pub fn run_rows(&mut self, rows: usize, job: impl Fn(Range<usize>) + Sync) {
        const ROWS: usize = 8;
        self.run(rows.div_ceil(ROWS), |task, _| job(task * ROWS..rows.min((task + 1) * ROWS)));
    }

    /// Calls `job(index, item, thread)` once for each item.
    pub fn run_each<T: Send>(&mut self, items: &mut [T], job: impl Fn(usize, &mut T, usize) + Sync) {
        let tasks = items.len();
        let items = Disjoint::new(items);
        // SAFETY: each index is one task.
        self.run(tasks, |task, thread| job(task, &mut unsafe { items.part(task, 1) }[0], thread));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A worker cannot end in a panic: it aborts instead.
            let _ = worker.join();
        }
    }
}

/// A slice whose parts several tasks write at once.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads reach elements only through `part`, whose callers keep their parts apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    pub fn address(&self, index: usize) -> *const u8 {
        self.start.wrapping_add(index).cast()
    }

    /// The start of `len` elements, for a task that writes scattered ones among them.
    #[inline(always)]
    pub fn elements(&self, start: usize, len: usize) -> *mut T {
        assert!(start + len <= self.len);
        self.start.wrapping_add(start)
    }

    /// # Safety
    /// No task may write these elements while the result is in use.
    #[inline(always)]
    pub unsafe fn read(&self, start: usize, len: usize) -> &'a [T] {
        assert!(start + len <= self.len);
        // SAFETY: in bounds by the assertion, and unchanging by the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }

    /// # Safety
    /// No other part that is still in use may overlap this one.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start + len <= self.len);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
