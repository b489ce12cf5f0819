//! A channel for one sequence's events, which uses the same few bytes for each.
//!
//! Tokio's channel walks through blocks of 32 slots. With thousands of streams each slot has left the caches before its
//! turn comes, and waiting for them took a tenth of the router's time outside the kernel.

use std::{
    collections::VecDeque,
    future::poll_fn,
    sync::{Arc, Mutex},
    task::{Poll, Waker},
};

use tokio::task::coop::cooperative;

use crate::{sequence::Event, sync::lock};

#[derive(Default)]
struct Mailbox {
    events: VecDeque<Event>,
    reader: Option<Waker>,
    /// A sender that waits for the receiver to go.
    writer: Option<Waker>,
    /// Whether either end has gone.
    is_closed: bool,
}

pub(crate) struct Sender(Arc<Mutex<Mailbox>>);

pub(super) struct Receiver(Arc<Mutex<Mailbox>>);

/// The receiver has gone.
pub(crate) struct Closed;

pub(super) fn channel() -> (Sender, Receiver) {
    let mailbox = Arc::<Mutex<Mailbox>>::default();
    (Sender(mailbox.clone()), Receiver(mailbox))
}

impl Sender {
    pub fn send(&self, event: Event) -> Result<(), Closed> {
        let mut mailbox = lock(&self.0);
        if mailbox.is_closed {
            return Err(Closed);
        }
        mailbox.events.push_back(event);
        let reader = mailbox.reader.take();
        drop(mailbox);
        reader.into_iter().for_each(Waker::wake);
        Ok(())
    }

    /// Waits until the receiver has gone.
    pub async fn closed(&self) {
        poll_fn(|context| {
            let mut mailbox = lock(&self.0);
            mailbox.writer = Some(context.waker().clone());
            if mailbox.is_closed { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let mut mailbox = lock(&self.0);
        mailbox.is_closed = true;
        let reader = mailbox.reader.take();
        drop(mailbox);
        reader.into_iter().for_each(Waker::wake);
    }
}

impl Mailbox {
    fn pop(&mut self) -> Option<Event> {
        /// Room that a reader keeps once it has caught up.
        const KEPT: usize = 16;
        let event = self.events.pop_front()?;
        if self.events.is_empty() {
            // This goes back to the first slot.
            self.events.clear();
            self.events.shrink_to(KEPT);
        }
        Some(event)
    }
}

impl Receiver {
    /// Nothing, once the sender has gone and all that it sent has been read. Safe to cancel.
    pub async fn recv(&mut self) -> Option<Event> {
        cooperative(poll_fn(|context| {
            let mut mailbox = lock(&self.0);
            let event = mailbox.pop();
            if event.is_some() || mailbox.is_closed {
                return Poll::Ready(event);
            }
            mailbox.reader = Some(context.waker().clone());
            Poll::Pending
        }))
        .await
    }

    pub fn try_recv(&mut self) -> Option<Event> {
        lock(&self.0).pop()
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let mut mailbox = lock(&self.0);
        (mailbox.is_closed, mailbox.events, mailbox.reader) = (true, VecDeque::new(), None);
        let writer = mailbox.writer.take();
        drop(mailbox);
        writer.into_iter().for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sequence::Update;

    #[tokio::test(flavor = "multi_thread")]
    async fn every_event_arrives_in_order_and_each_end_sees_the_other_go() {
        let (sender, mut receiver) = channel();
        let send = move |stages| assert!(sender.send(Event::Advanced(Update { stages, ..Update::default() })).is_ok());
        std::thread::spawn(move || (0..50_000).for_each(send));
        for expected in 0..50_000 {
            assert!(matches!(receiver.recv().await, Some(Event::Advanced(update)) if update.stages == expected));
        }
        assert!(receiver.recv().await.is_none());

        let (sender, receiver) = channel();
        tokio::join!(sender.closed(), async { drop(receiver) });
        assert!(sender.send(Event::Started).is_err());
    }
}
