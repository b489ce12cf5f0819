//! The embeddings that the shards hold for placeholders, and the one placeholder that they are encoding.
//!
//! A placeholder's rows are consecutive, and the room for them is a ring: the oldest make way for the newest. Prompts
//! are computed one after another, and so is what they need encoded. A prompt that needs another placeholder than the
//! one under way displaces that.

use crate::Placeholder;

struct Entry {
    key: [u8; 32],
    rows: std::ops::Range<usize>,
    stages_left: usize,
    /// The serial of the last step to read it.
    read_in: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Embeddings {
    entries: Vec<Entry>,
    /// The row after the newest entry's.
    next: usize,
}

impl Embeddings {
    fn find(&self, placeholder: &Placeholder) -> Option<usize> {
        self.entries.iter().position(|entry| entry.key == placeholder.key && entry.rows.len() == placeholder.len)
    }

    /// Those that no step has yet.
    pub fn stages_left(&self, placeholder: &Placeholder) -> usize {
        self.find(placeholder).map_or(placeholder.stages, |index| self.entries[index].stages_left)
    }

    /// Plans so many more of its stages, and gives its first row. `None` if `step` reads the rows that it would take.
    pub fn encode(&mut self, placeholder: &Placeholder, stages: usize, capacity: usize, step: u64) -> Option<usize> {
        let index = self.find(placeholder).or_else(|| self.insert(placeholder, capacity, step))?;
        self.entries[index].stages_left -= stages;
        Some(self.entries[index].rows.start)
    }

    fn insert(&mut self, placeholder: &Placeholder, capacity: usize, step: u64) -> Option<usize> {
        let first = if self.next + placeholder.len <= capacity { self.next } else { 0 };
        let rows = first..first + placeholder.len;
        let is_in_the_way = |entry: &Entry| entry.rows.start < rows.end && rows.start < entry.rows.end;
        if self.entries.iter().any(|entry| entry.read_in == Some(step) && is_in_the_way(entry)) {
            return None;
        }
        self.entries.retain(|entry| entry.stages_left == 0 && !is_in_the_way(entry));
        self.next = rows.end;
        self.entries.push(Entry { key: placeholder.key, rows, stages_left: placeholder.stages, read_in: None });
        Some(self.entries.len() - 1)
    }

    /// The first row of one that has no stage left, which is then kept for `step`.
    pub fn read(&mut self, placeholder: &Placeholder, step: u64) -> usize {
        let index = self.find(placeholder).expect("it was encoded");
        self.entries[index].read_in = Some(step);
        self.entries[index].rows.start
    }
}
