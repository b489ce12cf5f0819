//! The lock on a blob. The kernel releases it when its holder dies, so a waiting server takes the download over.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, Instant},
};

use super::{cache::create_parent, client::Failure, progress::Progress, tally::FileTally};
use crate::Error;

/// Polling, unlike a blocked thread, ends when the caller gives up.
const POLL: Duration = Duration::from_millis(50);
/// How long a holder may go without writing. Other tools write under names that cannot be watched, so it is long.
const STALL_LIMIT: Duration = Duration::from_secs(30 * 60);

/// Takes the lock at `path`, meanwhile showing how the holder's `partial` file grows. Dropping the file unlocks.
pub(super) async fn acquire(
    path: &Path,
    partial: &Path,
    file: &str,
    size: Option<u64>,
    tally: &mut FileTally,
) -> Result<File, Failure> {
    create_parent(path)?;
    let mut progress = None;
    let (mut written, mut last_change) = (0, Instant::now());
    loop {
        if let Some(lock) = try_acquire(path).map_err(Error::io(path))? {
            return Ok(lock);
        }
        let now_written = fs::metadata(partial).map_or(written, |metadata| metadata.len());
        if now_written != written {
            (written, last_change) = (now_written, Instant::now());
            tally.set(written);
        } else if last_change.elapsed() > STALL_LIMIT {
            let minutes = STALL_LIMIT.as_secs() / 60;
            let path = path.display();
            return Err(Failure::Lasting(format!(
                "another process has held {path} for {minutes} minutes without downloading: stop it and try again"
            )));
        }
        progress
            .get_or_insert_with(|| Progress::start("waiting for another download", file, size, written))
            .set(written);
        tokio::time::sleep(POLL).await;
    }
}

fn try_acquire(path: &Path) -> std::io::Result<Option<File>> {
    // Another user's lock file can be locked without being writable.
    let opened = File::options().append(true).create(true).open(path);
    let lock = opened.or_else(|error| File::open(path).map_err(|_| error))?;
    match lock.try_lock() {
        Ok(()) => {
            // Python's filelock may delete the file as it unlocks, and a lock on a deleted file excludes nobody.
            let locked = lock.metadata()?.ino();
            Ok(fs::metadata(path).is_ok_and(|named| named.ino() == locked).then_some(lock))
        }
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
