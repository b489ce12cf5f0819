//! Requests that run in stages, as an image does. A stage fills a device, so a step has one and no other work.
//!
//! The request that has had the least of the device goes next. So a short one passes long ones, and none waits for
//! ever. A stage counts once for each running request of its owner, which gives every owner the same share.

use std::collections::BTreeMap;

use crate::{Finish, Open, Progress, RequestId, Resume, SeqId, Stages, Token, Work};

/// In tokens. Reading the weights takes about as long, however small the stage.
const LEAST_COST: usize = 64;

struct Job {
    prompt: Vec<Token>,
    owner: u64,
    stages: Stages,
    /// Stages that were reported, here or by another replica. Those are run again in silence.
    reported: usize,
    /// Crashes that it had work in since it last advanced.
    crashes: u32,
    /// Present once it has a seat.
    sequence: Option<SeqId>,
    /// Stages that have been planned.
    planned: usize,
    /// What it has had of the device, counted from where the others stood when it got its seat.
    spent: u64,
}

#[derive(Default)]
pub(crate) struct Staged {
    jobs: BTreeMap<RequestId, Job>,
    in_flight: Option<RequestId>,
}

impl Staged {
    pub fn insert(&mut self, id: RequestId, prompt: Vec<Token>, owner: u64, stages: Stages, resume: &Resume) {
        let Resume { stages: reported, crashes, .. } = *resume;
        self.jobs.insert(id, Job { prompt, owner, stages, reported, crashes, sequence: None, planned: 0, spent: 0 });
    }

    /// Gives its sequence, if the shards have that open.
    pub fn remove(&mut self, id: RequestId) -> Option<SeqId> {
        self.jobs.remove(&id).filter(|job| job.planned > 0)?.sequence
    }

    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn running(&self) -> usize {
        self.seated().count()
    }

    /// The request of the step in flight, and the crashes that it has had.
    pub fn in_flight(&self) -> Option<(RequestId, u32)> {
        self.in_flight.and_then(|id| Some((id, self.jobs.get(&id)?.crashes)))
    }

    /// The next stage to run. No step may be in flight.
    pub fn plan(&mut self, seats: usize, last_sequence: &mut SeqId) -> Option<Work> {
        while let Some(id) = self.next_to_seat(seats) {
            let spent = self.seated().map(|(_, job)| job.spent).min().unwrap_or(0);
            last_sequence.0 += 1;
            let job = self.jobs.get_mut(&id).expect("it waits");
            (job.sequence, job.spent) = (Some(*last_sequence), spent);
        }
        let (id, owner) = self.seated().min_by_key(|(_, job)| job.spent).map(|(id, job)| (id, job.owner))?;
        let siblings = self.seats_of(owner);
        let job = self.jobs.get_mut(&id).expect("it has a seat");
        job.spent += (job.stages.tokens.max(LEAST_COST) * siblings) as u64;
        job.planned += 1;
        self.in_flight = Some(id);
        Some(Work {
            request: id,
            sequence: job.sequence.expect("it has a seat"),
            open: (job.planned == 1).then(|| Open { tokens: job.prompt.clone(), prompt_length: job.prompt.len() }),
            stage: Some(job.planned - 1),
            count: job.stages.tokens,
            new_blocks: Vec::new(),
            new_window_blocks: Vec::new(),
            state: None,
            start: 0,
            sample: false,
            scores: 0..0,
            draft: Vec::new(),
            embedded: Vec::new(),
        })
    }

    /// Records the one work item of the step in flight.
    pub fn commit(&mut self, work: &Work) -> Option<Progress> {
        self.in_flight = None;
        let job = self.jobs.get_mut(&work.request).filter(|job| job.sequence == Some(work.sequence))?;
        (job.planned > job.reported).then(|| {
            (job.reported, job.crashes) = (job.planned, 0);
            let finish = (job.planned == job.stages.count).then_some(Finish::Length);
            let (request, stages) = (work.request, job.planned);
            Progress { request, work: 0, scores: 0..0, token: None, stages, finish, cached_tokens: 0 }
        })
    }

    /// The oldest request of the owners with the fewest seats. The last seat is kept for an owner that has none.
    fn next_to_seat(&self, seats: usize) -> Option<RequestId> {
        let free = Some(seats.saturating_sub(self.running())).filter(|&free| free > 0)?;
        let waiting = self.jobs.iter().filter(|(_, job)| job.sequence.is_none());
        let (held, id) = waiting.map(|(&id, job)| (self.seats_of(job.owner), id)).min()?;
        (free > 1 || held == 0).then_some(id)
    }

    fn seats_of(&self, owner: u64) -> usize {
        self.seated().filter(|(_, job)| job.owner == owner).count()
    }

    fn seated(&self) -> impl Iterator<Item = (RequestId, &Job)> {
        self.jobs.iter().filter(|(_, job)| job.sequence.is_some()).map(|(&id, job)| (id, job))
    }
}
