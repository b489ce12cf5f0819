//! jemalloc, in place of the C library's allocator.
//!
//! It keeps blocks of one size together, so a router with thousands of streams misses the caches less. It also gives
//! freed memory back, where glibc would keep a server at the sum of its peaks.

#![allow(unsafe_code)]

use std::ffi::c_char;

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// One thread returns pages within two seconds, even while the server is idle. Weights and pools are mapped apart and ask
/// for huge pages themselves; here those would only hold memory.
// SAFETY: jemalloc reads a pointer to a C string from the symbol of this name, and nothing else defines it.
#[unsafe(export_name = "_rjem_malloc_conf")]
static OPTIONS: &c_char =
    // SAFETY: the string is static, and has a first byte.
    unsafe { &*c"background_thread:true,max_background_threads:1,dirty_decay_ms:2000,thp:never".as_ptr() };
