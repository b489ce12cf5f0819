//! Collectives between GPUs, within a host or across hosts.
//!
//! The communicator is a blocking one, since NCCL may hand each call on a non-blocking one to a new thread. What can
//! block for ever, which is making it, connecting it and aborting it, runs on a thread that we can leave behind.

use std::{
    ffi::{c_char, c_int, c_void},
    ptr::null_mut,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use cudarc::driver::sys::CUstream;
use shardfleet_backend::{Collective, Error, Result};

use super::{
    driver::Context,
    memory::{Array, Pinned, Ptr},
    owned_text,
};
use crate::libraries::{self, Kind};

type Comm = *mut c_void;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

// From nccl.h.
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

#[derive(Clone, Copy)]
struct Api {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int) -> c_int,
    async_error: unsafe extern "C" fn(Comm, *mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Comm) -> c_int,
    explain: unsafe extern "C" fn(c_int) -> *const c_char,
    last_error: unsafe extern "C" fn(Comm) -> *const c_char,
    all_reduce: unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, c_int, Comm, CUstream) -> c_int,
    all_gather: unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, Comm, CUstream) -> c_int,
    broadcast: unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, c_int, Comm, CUstream) -> c_int,
}

impl Api {
    fn open() -> Result<Self> {
        let library = libraries::open(Kind::Nccl)?;
        // SAFETY: the types are those of nccl.h.
        unsafe {
            Ok(Self {
                unique_id: library.symbol("ncclGetUniqueId")?,
                init_rank: library.symbol("ncclCommInitRank")?,
                async_error: library.symbol("ncclCommGetAsyncError")?,
                abort: library.symbol("ncclCommAbort")?,
                explain: library.symbol("ncclGetErrorString")?,
                last_error: library.symbol("ncclGetLastError")?,
                all_reduce: library.symbol("ncclAllReduce")?,
                all_gather: library.symbol("ncclAllGather")?,
                broadcast: library.symbol("ncclBroadcast")?,
            })
        }
    }

    fn check(&self, status: c_int, doing: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both give strings that NCCL keeps, and the second ignores its communicator.
        let (name, detail) = unsafe { (owned_text((self.explain)(status)), owned_text((self.last_error)(null_mut()))) };
        Err(Error::Device(format!("NCCL cannot {doing}: {name}. {}", detail.trim()).trim_end().to_owned()))
    }
}

/// Where rank 0 listens for the other ranks. Only rank 0 makes one, and it must then join.
pub fn invitation() -> Result<Vec<u8>> {
    let (api, mut id) = (Api::open()?, UniqueId([0; 128]));
    // SAFETY: the pointer is to a live id.
    api.check(unsafe { (api.unique_id)(&mut id) }, "listen for the other ranks")?;
    Ok(id.0.to_vec())
}

/// Floats on the device.
pub struct Floats {
    pub start: Ptr<f32>,
    pub count: usize,
}

struct Communicator(Comm);

// SAFETY: NCCL allows a communicator on any thread, one at a time, and this has one owner.
unsafe impl Send for Communicator {}

pub struct Nccl {
    api: Api,
    context: Arc<Context>,
    comm: Communicator,
    rank: usize,
    size: usize,
}

impl Nccl {
    /// Meets the other ranks and proves the links with an all-reduce, all within `patience`.
    pub fn join(
        context: &Arc<Context>,
        invitation: &[u8],
        rank: usize,
        size: usize,
        patience: Duration,
    ) -> Result<Self> {
        let (api, started) = (Api::open()?, Instant::now());
        let id = invitation.try_into().map(UniqueId).map_err(|_| Error::Device("rank 0 sent no NCCL id".into()))?;
        let (value, mut host) = (Array::<f32>::unset(context, 1)?, Pinned::new(context, 4)?);
        host.contents(patience, || Ok(()))?.copy_from_slice(&(rank as f32 + 1.0).to_ne_bytes());
        host.send(value.ptr().cast(), 4)?;

        let (shared, mut trial) = (context.clone(), Floats { start: value.ptr(), count: 1 });
        let connected = within(patience, move || {
            shared.bind()?;
            let mut comm = null_mut();
            // SAFETY: the pointer is to a live handle.
            api.check(unsafe { (api.init_rank)(&mut comm, size as c_int, id, rank as c_int) }, "form the group")?;
            let mut this = Self { api, context: shared, comm: Communicator(comm), rank, size };
            // Ranks connect at their first collective, which blocks until they have.
            this.all_reduce(&mut trial).map(|()| this)
        });
        let Some(this) = connected.transpose()? else {
            context.give_up();
            return Err(absent(rank, size, patience));
        };

        host.fetch(value.ptr(), 1)?;
        let left = patience.saturating_sub(started.elapsed());
        let sum = host.contents(left, || this.check_health()).map_err(|error| this.blame(error, patience))?;
        let (sum, expected) = (bytemuck::pod_read_unaligned::<f32>(sum), (size * (size + 1) / 2) as f32);
        if sum != expected {
            return Err(Error::Device(format!("a trial all-reduce gave {sum}, not {expected}")));
        }
        Ok(this)
    }

    /// Reports a link that has broken under a queued collective, which would otherwise just never end.
    pub fn check_health(&self) -> Result<()> {
        let mut status = 0;
        // SAFETY: the communicator is live, and the pointer is to a live integer.
        self.api.check(unsafe { (self.api.async_error)(self.comm.0, &mut status) }, "report its state")?;
        self.api.check(status, "reach another rank")
    }

    /// A stream that misses its deadline in a group is nearly always waiting for another rank.
    pub fn blame(&self, error: Error, waited: Duration) -> Error {
        if self.context.is_stuck() { absent(self.rank, self.size, waited) } else { error }
    }
}

/// NCCL does not say which rank it waits for, so this names every other.
fn absent(rank: usize, size: usize, waited: Duration) -> Error {
    Error::PeersAbsent { ranks: (0..size).filter(|other| *other != rank).collect(), seconds: waited.as_secs_f32() }
}

/// Gives nothing if `work` outlasts `patience`, and then leaves it running.
fn within<T: Send + 'static>(
    patience: Duration,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Option<Result<T>> {
    // NCCL's search of the topology can need more than the 2 MiB of a Rust thread.
    let builder = thread::Builder::new().name("nccl".into()).stack_size(32 << 20);
    let (sender, outcome) = mpsc::sync_channel(1);
    match builder.spawn(move || _ = sender.send(work())) {
        Ok(_) => outcome.recv_timeout(patience).ok(),
        Err(error) => Some(Err(Error::Device(format!("cannot start a thread for NCCL: {error}")))),
    }
}

impl Collective for Nccl {
    type Memory = Floats;

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_reduce(&mut self, values: &mut Floats) -> Result<()> {
        if values.count == 0 {
            return Ok(());
        }
        let (start, stream) = (values.start.raw(), self.context.stream);
        // SAFETY: the handles are live, and no host memory is involved.
        let status = unsafe { (self.api.all_reduce)(start, start, values.count, FLOAT32, SUM, self.comm.0, stream) };
        self.api.check(status, "all-reduce")
    }

    fn all_gather(&mut self, part: &Floats, whole: Option<&mut Floats>) -> Result<()> {
        let whole = whole.expect("NCCL passes the parts on through every rank's whole");
        assert_eq!(whole.count, part.count * self.size);
        let (from, to, stream) = (part.start.raw(), whole.start.raw(), self.context.stream);
        // SAFETY: the handles are live, and no host memory is involved.
        let status = unsafe { (self.api.all_gather)(from, to, part.count, FLOAT32, self.comm.0, stream) };
        self.api.check(status, "all-gather")
    }

    fn broadcast(&mut self, values: &mut Floats, root: usize) -> Result<()> {
        let (start, root, stream) = (values.start.raw(), root as c_int, self.context.stream);
        // SAFETY: the handles are live, and no host memory is involved.
        let status = unsafe { (self.api.broadcast)(start, start, values.count, FLOAT32, root, self.comm.0, stream) };
        self.api.check(status, "broadcast")
    }
}

impl Drop for Nccl {
    /// Aborts, because destroying would wait for the other ranks. That also ends any kernel that is waiting for them.
    fn drop(&mut self) {
        let (api, context, comm) = (self.api, self.context.clone(), Communicator(self.comm.0));
        let aborted = within(Duration::from_millis(500), move || {
            let comm = comm;
            context.bind()?;
            // SAFETY: the communicator is live, and is not used again.
            api.check(unsafe { (api.abort)(comm.0) }, "abort")
        });
        if !matches!(aborted, Some(Ok(()))) {
            self.context.give_up();
        }
    }
}
