//! Pictures at a tower's size: those that requests are using, and as many recent ones as then fit.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use lru::LruCache;
use shardfleet_pictures::MAX_PIXELS;
use tokio::sync::Semaphore;

use crate::{error::Error, sync::lock};

pub(super) type Key = [u8; 32];

/// Whatever its own size, a picture may be scaled up to a few million pixels. This also bounds the threads.
const LEAST_PIXELS: usize = MAX_PIXELS / 8;

pub(crate) struct PictureStore {
    pub(super) limit: usize,
    /// The most bytes of a file that is fetched.
    pub(super) file_limit: usize,
    held: Mutex<Held>,
    /// A permit for each pixel that may be in decoding at once.
    decoding: Arc<Semaphore>,
}

struct Held {
    /// A request holds slices of its pictures, so those that are unique are in no one's use.
    pictures: LruCache<Key, Bytes>,
    bytes: usize,
}

impl PictureStore {
    pub fn new(limit: usize, file_limit: usize) -> Self {
        let held = Mutex::new(Held { pictures: LruCache::unbounded(), bytes: 0 });
        Self { limit, file_limit, held, decoding: Arc::new(Semaphore::new(MAX_PIXELS)) }
    }

    /// Unless they are here, has `make` turn a picture of so many `pixels` into so many `bytes`, on another thread.
    pub(super) async fn get_or_make(
        &self,
        key: Key,
        [pixels, bytes]: [usize; 2],
        make: impl FnOnce() -> Result<Vec<u8>, Error> + Send + 'static,
    ) -> Result<Bytes, Error> {
        if let Some(found) = lock(&self.held).get_or_make_room(&key, bytes, self.limit)? {
            return Ok(found);
        }
        let share = self.decoding.clone().acquire_many_owned(pixels.clamp(LEAST_PIXELS, MAX_PIXELS) as u32).await;
        // The work holds its share, since it goes on even if its client leaves.
        let made = tokio::task::spawn_blocking(move || (make(), share).0).await;
        let made = Bytes::from(made.map_err(|error| Error::Failed(error.to_string()))??);
        let mut held = lock(&self.held);
        let found = held.get_or_make_room(&key, bytes, self.limit)?;
        Ok(found.unwrap_or_else(|| {
            held.bytes += made.len();
            held.pictures.put(key, made.clone());
            made
        }))
    }
}

impl Held {
    fn get_or_make_room(&mut self, key: &Key, bytes: usize, limit: usize) -> Result<Option<Bytes>, Error> {
        if let Some(found) = self.pictures.get(key) {
            return Ok(Some(found.clone()));
        }
        while self.bytes + bytes > limit {
            let Some((&unused, _)) = self.pictures.iter().rev().find(|(_, pixels)| pixels.is_unique()) else {
                let fix = "retry shortly, or raise --max-picture-bytes";
                return Err(Error::Overloaded(format!(
                    "open requests hold most of the {limit} bytes for pictures: {fix}"
                )));
            };
            self.bytes -= self.pictures.pop(&unused).map_or(0, |pixels| pixels.len());
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_picture_in_use_stays_and_an_unused_one_makes_way() {
        let store = PictureStore::new(20, 0);
        let get = |key, value| store.get_or_make([key; 32], [1, 10], move || Ok(vec![value; 10]));
        let (first, second) = (get(1, 1).await.unwrap().slice(..1), get(2, 2).await.unwrap());
        assert!(matches!(get(3, 3).await, Err(Error::Overloaded(_))));
        drop(second);
        for (key, made, expected) in [(3, 3, 3), (1, 9, first[0]), (2, 9, 9)] {
            assert_eq!(get(key, made).await.unwrap()[0], expected);
        }
    }
}
