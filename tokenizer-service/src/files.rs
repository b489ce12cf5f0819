//! Reads a tokenizer's files, with errors that name the usual faults.

use std::{
    fs::File,
    io::{ErrorKind, Read},
    path::Path,
};

use crate::Error;

/// Several times the largest published `tokenizer.json`.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// A text file without its byte-order mark, or `None` if there is no such file.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>, Error> {
    let file = match path.metadata() {
        Err(e) if e.kind() == ErrorKind::NotFound && path.is_symlink() => {
            return Err(Error::load(path, "it is a link to a file that is not there: mount or copy that too"));
        }
        Err(e) if e.kind() == ErrorKind::NotFound => return Ok(None),
        // Opening a pipe would wait for ever.
        Ok(metadata) if !metadata.is_file() => return Err(Error::load(path, "it is not a regular file")),
        _ => File::open(path).map_err(|e| Error::load(path, e))?,
    };
    let mut text = String::new();
    file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text).map_err(|e| Error::load(path, e))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::load(path, format!("it is over {} MiB, so not a tokenizer file", MAX_FILE_BYTES >> 20)));
    }
    if text.starts_with("version https://git-lfs") {
        return Err(Error::load(path, "it is a Git LFS pointer: run `git lfs pull` in its folder"));
    }
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(Some(text))
}
