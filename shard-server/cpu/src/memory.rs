//! Zeroed memory on huge pages, for weights, activations and the KV pool.
#![allow(unsafe_code)]

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
};

use memmap2::{Advice, MmapOptions, MmapRaw};
use shardfleet_backend::{Error, Result};

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;
/// Most matrices are smaller than a few huge pages, so they share mappings. An untouched tail costs nothing.
const MAPPING_BYTES: usize = 64 << 20;

/// Plain data for which zero bytes are a valid value.
pub trait Element: Copy + Default + Send + Sync {}
impl Element for f32 {}
impl Element for i16 {}
impl Element for u16 {}
impl Element for u8 {}

/// Hands out regions one after another. A mapping goes when its last region does.
#[derive(Default)]
pub struct Arena {
    current: Option<(Arc<MmapRaw>, usize)>,
}

impl Arena {
    /// `len` zeros, aligned to a cache line. Their pages become resident when first written.
    pub fn zeros<T: Element>(&mut self, len: usize) -> Result<Region<T>> {
        let bytes = (len * size_of::<T>()).next_multiple_of(CACHE_LINE);
        let (mapping, used) = match self.current.take() {
            Some((mapping, used)) if used + bytes <= mapping.len() => (mapping, used),
            _ => map(bytes)?,
        };
        self.current = Some((mapping.clone(), used + bytes));
        Ok(Region { start: mapping.as_mut_ptr().wrapping_add(used).cast(), len, _mapping: mapping })
    }

    /// Zeros that are resident at once, so that a lack of memory shows at start-up and not under load.
    pub fn resident_zeros<T: Element>(&mut self, len: usize) -> Result<Region<T>> {
        let mut region = self.zeros(len)?;
        region.fill(T::default());
        Ok(region)
    }
}

/// A mapping with room for `bytes` after the offset of its first huge page.
fn map(bytes: usize) -> Result<(Arc<MmapRaw>, usize)> {
    let mapping = MmapOptions::new().len(bytes.max(MAPPING_BYTES) + HUGE_PAGE).map_anon();
    let mapping = MmapRaw::from(mapping.map_err(|e| Error::OutOfMemory { bytes, cause: e.to_string() })?);
    // A kernel without huge pages refuses, and ordinary pages then serve.
    let _ = mapping.advise(Advice::HugePage);
    let offset = mapping.as_ptr().align_offset(HUGE_PAGE);
    Ok((Arc::new(mapping), offset))
}

/// An owned slice of an arena.
pub struct Region<T> {
    start: *mut T,
    len: usize,
    _mapping: Arc<MmapRaw>,
}

// SAFETY: a region is the only way to its bytes, as a `Box<[T]>` is.
unsafe impl<T: Element> Send for Region<T> {}
// SAFETY: as above; a shared region gives only shared slices.
unsafe impl<T: Element> Sync for Region<T> {}

impl<T: Element> Deref for Region<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the range is aligned, zero-initialised, inside the mapping that we hold, and given to no other region.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl<T: Element> DerefMut for Region<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `&mut self` excludes every other borrow.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}
