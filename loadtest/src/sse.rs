//! Server-sent events, parsed from bytes that may be cut anywhere.

use anyhow::ensure;

const MAX_EVENT_BYTES: usize = 64 << 20;

/// Collects the `data` and the `id` of each event. Comments and other fields are skipped.
#[derive(Default)]
pub struct Parser {
    line: Vec<u8>,
    data: Vec<u8>,
    id: Option<Vec<u8>>,
    /// Of the last whole event that had one.
    pub last_id: Option<Vec<u8>>,
    /// The last line ended in a carriage return, so a line feed that comes next belongs to it.
    after_return: bool,
}

impl Parser {
    /// Calls `on_event` with the data of each event that `bytes` completes.
    pub fn feed(&mut self, bytes: &[u8], mut on_event: impl FnMut(&[u8]) -> anyhow::Result<()>) -> anyhow::Result<()> {
        for &byte in bytes {
            match byte {
                b'\n' if self.after_return => {}
                b'\n' | b'\r' => self.end_line(&mut on_event)?,
                _ => self.line.push(byte),
            }
            self.after_return = byte == b'\r';
        }
        ensure!(self.line.len() + self.data.len() <= MAX_EVENT_BYTES, "an event is over {MAX_EVENT_BYTES} bytes long");
        Ok(())
    }

    fn end_line(&mut self, on_event: &mut impl FnMut(&[u8]) -> anyhow::Result<()>) -> anyhow::Result<()> {
        if self.line.is_empty() {
            if let Some(data) = self.data.strip_suffix(b"\n") {
                on_event(data)?;
            }
            self.data.clear();
            self.last_id = self.id.take().or(self.last_id.take());
        } else if let Some(value) = self.line.strip_prefix(b"id:") {
            self.id = Some(value.trim_ascii_start().to_vec());
        } else if let Some(value) = self.line.strip_prefix(b"data:") {
            self.data.extend_from_slice(value.strip_prefix(b" ").unwrap_or(value));
            self.data.push(b'\n');
        }
        self.line.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

    use super::*;

    fn parse<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<String> {
        let (mut parser, mut events) = (Parser::default(), Vec::new());
        for piece in pieces {
            let keep = |data: &[u8]| {
                events.push(String::from_utf8(data.to_vec())?);
                Ok(())
            };
            parser.feed(piece, keep).unwrap();
        }
        events
    }

    #[test]
    fn only_finished_events_with_data_count() {
        let wire = b": keep-alive\n\nevent: x\ndata:a\ndata:  b\n\ndata: unfinished\n";
        assert_eq!(parse([&wire[..]]), ["a\n b"]);
    }

    #[test]
    fn an_id_counts_once_its_event_is_whole() {
        let mut parser = Parser::default();
        parser.feed(b"id: 1\ndata: a\n\n: keep-alive\n\nid: 2\ndata: b\n", |_| Ok(())).unwrap();
        assert_eq!(parser.last_id.unwrap(), b"1");
    }

    #[test]
    fn an_endless_line_is_an_error() {
        let mut parser = Parser { line: vec![b'x'; MAX_EVENT_BYTES], ..Parser::default() };
        assert!(parser.feed(b"x", |_| Ok(())).is_err());
    }

    #[test]
    fn events_survive_any_line_ending_and_any_cuts() {
        let fragments = ["a", " ", ":", "data:", "猫", "🦀", "\n", "{\"k\": 1}", "[DONE]"];
        let mut rng = StdRng::seed_from_u64(0);
        for _ in 0..2000 {
            let ending = ["\n", "\r\n", "\r"].choose(&mut rng).unwrap();
            let (mut events, mut wire) = (Vec::new(), String::new());
            for _ in 0..rng.random_range(0..6) {
                let event: String = (0..rng.random_range(0..8)).map(|_| *fragments.choose(&mut rng).unwrap()).collect();
                for line in event.split('\n') {
                    if rng.random_bool(0.3) {
                        wire +=
                            &format!("{}{ending}", [": data: no", "id: 7", "database: no"].choose(&mut rng).unwrap());
                    }
                    let space = if line.starts_with(' ') || rng.random() { " " } else { "" };
                    wire += &format!("data:{space}{line}{ending}");
                }
                wire += &ending.repeat(rng.random_range(1..3));
                events.push(event);
            }
            let mut rest = wire.as_bytes();
            let pieces = std::iter::from_fn(|| {
                (!rest.is_empty()).then(|| rest.split_off(..rng.random_range(0..=rest.len().min(9))).unwrap())
            });
            assert_eq!(parse(pieces), events, "{wire:?}");
        }
    }
}
