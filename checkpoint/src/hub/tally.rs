//! Counts the bytes of weights that have arrived, over all files, for whoever watches a launch.

use tokio::sync::watch;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DownloadedBytes {
    pub done: u64,
    /// Of the files that the cache lacked.
    pub total: u64,
}

/// Its clones share one count.
#[derive(Clone, Default)]
pub struct DownloadTally(watch::Sender<DownloadedBytes>);

impl DownloadTally {
    pub fn subscribe(&self) -> watch::Receiver<DownloadedBytes> {
        self.0.subscribe()
    }

    /// Adds a file to the total.
    pub(super) fn expect(&self, size: u64) -> FileTally {
        self.0.send_modify(|bytes| bytes.total = bytes.total.saturating_add(size));
        FileTally { all: self.clone(), size, done: 0 }
    }
}

/// One file's part of a tally. The default counts nothing.
#[derive(Default)]
pub(super) struct FileTally {
    all: DownloadTally,
    size: u64,
    done: u64,
}

impl FileTally {
    /// It goes down when a download starts again.
    pub fn set(&mut self, done: u64) {
        let before = std::mem::replace(&mut self.done, done.min(self.size));
        self.all.0.send_modify(|bytes| bytes.done = bytes.done.saturating_sub(before).saturating_add(self.done));
    }

    pub fn finish(&mut self) {
        self.set(self.size);
    }
}
