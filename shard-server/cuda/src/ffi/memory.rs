//! Memory on the device, and pinned memory on the host through which all copies pass.

use std::{
    ffi::c_void,
    marker::PhantomData,
    ops::Range,
    ptr::null_mut,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUresult};
use shardfleet_backend::{Error, Result};

use super::driver::{Context, Event};
use crate::libraries::check;

/// The driver hands out large allocations in pages of this size.
const PAGE_BYTES: usize = 2 << 20;

/// The bits of a bfloat16 or a float16, whichever the kernels were compiled for.
#[repr(transparent)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Half(pub u16);

/// The address of a `T` on the device.
#[repr(transparent)]
pub struct Ptr<T>(u64, PhantomData<T>);

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Ptr<T> {
    pub const NULL: Self = Self(0, PhantomData);

    pub fn address(self) -> u64 {
        self.0
    }

    pub fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0, PhantomData)
    }

    pub fn add(self, count: usize) -> Self {
        Self(self.0 + (count * size_of::<T>()) as u64, PhantomData)
    }

    /// The form that cuBLAS and NCCL take.
    pub(super) fn raw(self) -> *mut c_void {
        std::ptr::without_provenance_mut(self.0 as usize)
    }
}

/// Elements on the device, in an allocation of their own.
pub struct Array<T> {
    context: Arc<Context>,
    start: Ptr<T>,
    len: usize,
}

impl<T> Array<T> {
    /// Holds whatever was there before.
    pub fn unset(context: &Arc<Context>, len: usize) -> Result<Self> {
        let (bytes, mut address) = (len * size_of::<T>(), 0);
        if bytes > 0 {
            // SAFETY: the pointer is to a live integer.
            match unsafe { sys::cuMemAlloc_v2(&mut address, bytes) } {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(out_of_memory(context, bytes)),
                result => check(result, "allocate GPU memory")?,
            }
        }
        context.allocated.fetch_add(footprint(bytes), Relaxed);
        Ok(Self { context: context.clone(), start: Ptr(address, PhantomData), len })
    }

    pub fn zeros(context: &Arc<Context>, len: usize) -> Result<Self> {
        let array = Self::unset(context, len)?;
        array.clear()?;
        Ok(array)
    }

    pub fn clear(&self) -> Result<()> {
        if self.len == 0 {
            return Ok(());
        }
        // SAFETY: the range is the allocation.
        check(unsafe { sys::cuMemsetD8Async(self.start.0, 0, self.bytes(), self.context.stream) }, "clear GPU memory")
    }

    /// Waits for all queued work, and gives the first `count` elements. No step may do this.
    pub fn download(&self, count: usize) -> Result<Vec<T>>
    where
        T: Pod,
    {
        let (bytes, patience) = (count * size_of::<T>(), Duration::from_secs(120));
        let mut pinned = Pinned::new(&self.context, bytes)?;
        pinned.fetch(self.range(0, count), count)?;
        Ok(bytemuck::cast_slice(&pinned.contents(patience, || Ok(()))?[..bytes]).to_vec())
    }

    /// Grows to at least `len` elements, without keeping any.
    pub fn make_room(&mut self, len: usize) -> Result<()> {
        if len > self.len {
            // The old memory goes first, so that the two are never held together.
            *self = Self::unset(&self.context, 0)?;
            *self = Self::unset(&self.context, len)?;
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// Null if the array is empty.
    pub fn ptr(&self) -> Ptr<T> {
        self.start
    }

    /// The address of `count` elements from `first` on, which must all be inside the array.
    pub fn range(&self, first: usize, count: usize) -> Ptr<T> {
        assert!(first + count <= self.len, "{count} elements from {first} on overrun an array of {}", self.len);
        self.start.add(first)
    }

    /// Queues a copy of these elements to elsewhere on the device.
    pub fn copy_to(&self, target: Ptr<T>, elements: Range<usize>) -> Result<()> {
        if elements.is_empty() {
            return Ok(());
        }
        let (source, bytes) = (self.range(elements.start, elements.len()), elements.len() * size_of::<T>());
        // SAFETY: no host memory is involved.
        check(unsafe { sys::cuMemcpyDtoDAsync_v2(target.0, source.0, bytes, self.context.stream) }, "copy on the GPU")
    }
}

impl<T> Drop for Array<T> {
    fn drop(&mut self) {
        if self.len > 0 && self.context.settle() {
            // SAFETY: the address came from `cuMemAlloc`, and the stream is empty.
            unsafe { sys::cuMemFree_v2(self.start.0) };
            self.context.allocated.fetch_sub(footprint(self.bytes()), Relaxed);
        }
    }
}

/// Small allocations share pages.
fn footprint(bytes: usize) -> usize {
    bytes.next_multiple_of(if bytes > PAGE_BYTES / 2 { PAGE_BYTES } else { 512 })
}

fn out_of_memory(context: &Context, bytes: usize) -> Error {
    let (free, total) = context.memory().unwrap_or_default();
    let cause = format!(
        "the GPU has {} of {} MiB free, and this shard's weights and buffers hold {} MiB. Stop what else uses it \
         (`nvidia-smi` lists that), raise --num-shard, or lower --max-batch-prefill-tokens or --max-batch-total-tokens",
        free >> 20,
        total >> 20,
        context.allocated() >> 20,
    );
    Error::OutOfMemory { bytes, cause }
}

/// Host memory that the device copies to or from by itself. The host can reach it only when no copy is queued.
pub struct Pinned {
    context: Arc<Context>,
    start: *mut u8,
    bytes: usize,
    copied: Event,
}

impl Pinned {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let (copied, mut start, bytes) = (Event::new(context)?, null_mut(), bytes.max(1));
        // SAFETY: the pointer is to a live pointer. No flags, because write-combined memory is slow to read.
        match unsafe { sys::cuMemHostAlloc(&mut start, bytes, 0) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                let cause = "the host would not pin it. In a container, pass --ulimit memlock=-1".into();
                return Err(Error::OutOfMemory { bytes, cause });
            }
            result => check(result, "pin host memory")?,
        }
        // SAFETY: the allocation is this long.
        unsafe { start.cast::<u8>().write_bytes(0, bytes) };
        Ok(Self { context: context.clone(), start: start.cast(), bytes, copied })
    }

    /// Whether the last copy, and so everything queued before it, has run.
    pub fn is_ready(&self) -> Result<bool> {
        self.copied.has_passed()
    }

    /// Waits for the last copy, as [`Event::wait`] does. The bytes are aligned for any type.
    pub fn contents(&mut self, patience: Duration, watch: impl FnMut() -> Result<()>) -> Result<&mut [u8]> {
        self.copied.wait(patience, watch)?;
        // SAFETY: the bytes are initialised, no copy is queued, and queueing one needs the borrow that this holds.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start, self.bytes) })
    }

    /// Queues a copy of the first `bytes` to the device.
    pub fn send(&mut self, target: Ptr<u8>, bytes: usize) -> Result<()> {
        assert!(bytes <= self.bytes);
        // SAFETY: the range is inside the allocation, which outlives the copy and is out of reach until the event.
        let result = unsafe { sys::cuMemcpyHtoDAsync_v2(target.0, self.start.cast(), bytes, self.context.stream) };
        check(result, "copy to the GPU")?;
        self.copied.record()
    }

    /// Queues a copy of `count` elements from the device. With none, it still marks this point of the stream.
    pub fn fetch<T: Pod>(&mut self, source: Ptr<T>, count: usize) -> Result<()> {
        let bytes = count * size_of::<T>();
        assert!(bytes <= self.bytes);
        if bytes > 0 {
            // SAFETY: as in `send`.
            let result = unsafe { sys::cuMemcpyDtoHAsync_v2(self.start.cast(), source.0, bytes, self.context.stream) };
            check(result, "copy from the GPU")?;
        }
        self.copied.record()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.context.settle() {
            // SAFETY: the address came from `cuMemHostAlloc`, and the stream is empty.
            unsafe { sys::cuMemFreeHost(self.start.cast()) };
        }
    }
}
