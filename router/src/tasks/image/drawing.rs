//! The images of a request on their way: their steps, their files, and what they cost.

use std::sync::Arc;

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};

use super::ImageInfo;
use crate::{
    admission::{AdmissionPermit, QuotaCharge},
    context::RequestContext,
    error::Error,
    replica::Flight,
    sequence::Update,
    tasks::Tasks,
};

pub(crate) enum ImageEvent {
    /// `step` denoising steps of an image are done. It is 0 once the prompt has been encoded.
    Progress {
        index: usize,
        step: u32,
    },
    Done(Image),
}

pub(crate) struct Image {
    pub index: usize,
    pub file: Vec<u8>,
}

/// Dropping it cancels the images that are not done.
pub(crate) struct Drawing {
    /// Absent after the last event.
    open: Option<Open>,
    info: Arc<ImageInfo>,
    context: RequestContext,
    steps_done: usize,
    images_left: usize,
}

struct Open {
    events: BoxStream<'static, Result<ImageEvent, Error>>,
    charge: Option<QuotaCharge>,
    _permit: AdmissionPermit,
}

impl Drawing {
    /// As many images run at once as the permit has places.
    pub(super) fn new(
        (tasks, context): (&Arc<Tasks>, &RequestContext),
        info: Arc<ImageInfo>,
        flights: Vec<Flight>,
        permit: AdmissionPermit,
        charge: Option<QuotaCharge>,
    ) -> Self {
        let (images_left, tasks, shared) = (flights.len(), tasks.clone(), info.clone());
        let updates = stream::iter(flights).enumerate().map(updates).flatten_unordered(permit.places);
        // With two at a time, the next image starts while a file is being written.
        let events = updates.map_ok(move |it| event(tasks.clone(), shared.clone(), it)).try_buffered(2).boxed();
        Self {
            open: Some(Open { events, charge, _permit: permit }),
            info,
            context: context.clone(),
            steps_done: 0,
            images_left,
        }
    }

    /// The next event of any image. An error ends them all. Safe to cancel.
    pub async fn next(&mut self) -> Option<Result<ImageEvent, Error>> {
        let (open, record) = (self.open.as_mut()?, &self.context.record);
        let next = open.events.next().await?;
        match &next {
            Ok(ImageEvent::Progress { step, .. }) => self.steps_done += usize::from(*step > 0),
            Ok(ImageEvent::Done(_)) => self.images_left -= 1,
            Err(error) => record.failed(error),
        }
        open.charge.iter_mut().for_each(|charge| charge.set_output_tokens(self.steps_done * self.info.image_tokens));
        if self.steps_done == 0 && next.as_ref().is_err_and(Error::is_refusal) {
            open.charge.take().into_iter().for_each(QuotaCharge::refund_later);
        }
        if self.images_left == 0 {
            record.completed(0);
        }
        self.open.take_if(|_| next.is_err() || self.images_left == 0);
        Some(next)
    }

    /// Every file, in order.
    pub async fn collect(mut self) -> Result<Vec<Image>, Error> {
        let mut images = Vec::new();
        while let Some(event) = self.next().await.transpose()? {
            if let ImageEvent::Done(image) = event {
                self.context.memory.resize(self.context.memory.bytes() + image.file.len());
                images.push(image);
            }
        }
        images.sort_by_key(|image| image.index);
        Ok(images)
    }
}

fn updates((index, flight): (usize, Flight)) -> BoxStream<'static, Result<(usize, Update), Error>> {
    let next = move |flight: Option<Box<Flight>>| async move {
        let Some(mut flight) = flight else { return Ok(None) };
        let update = flight.next().await?;
        let rest = update.finish.is_none().then_some(flight);
        Ok(Some(((index, update), rest)))
    };
    stream::try_unfold(Some(Box::new(flight)), next).boxed()
}

async fn event(tasks: Arc<Tasks>, info: Arc<ImageInfo>, (index, update): (usize, Update)) -> Result<ImageEvent, Error> {
    let (Update { stages, pixels, finish, .. }, ImageInfo { size, format, quality, .. }) = (update, &*info);
    if finish.is_none() {
        return Ok(ImageEvent::Progress { index, step: stages.saturating_sub(1) as u32 });
    }
    let (size, format, quality, bytes) = (*size, *format, *quality, pixels.len());
    if bytes != (3 * size.width * size.height) as usize {
        return Err(Error::Failed(format!("the shards gave {bytes} bytes for an image of {size}")));
    }
    let encode = move || {
        format.encode(&pixels, [size.width, size.height], quality).map_err(|error| Error::Failed(error.to_string()))
    };
    Ok(ImageEvent::Done(Image { index, file: tasks.workers.run(bytes, encode).await?? }))
}
