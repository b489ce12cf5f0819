//! One tensor, mapped from its file.

#![allow(unsafe_code)]

use std::{fs::File, io};

use memmap2::{Mmap, MmapOptions};

use crate::DType;

/// A mapping of one tensor alone, so that dropping it takes its pages out of the process.
#[derive(Debug)]
pub struct Tensor {
    mapping: Mmap,
    dtype: DType,
}

impl Tensor {
    pub(super) fn map(file: &File, offset: u64, len: u64, dtype: DType) -> io::Result<Self> {
        // SAFETY: the mapping is read-only and its range was checked against the file's size. It stays sound unless
        // the file is rewritten in place meanwhile, which hub caches never do: they rename finished files into place.
        let mapping = unsafe { MmapOptions::new().offset(offset).len(len as usize).map(file)? };
        Ok(Self { mapping, dtype })
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The values, row-major and little-endian. They need not be aligned.
    pub fn bytes(&self) -> &[u8] {
        &self.mapping
    }
}
