//! The context that the guards have given a call.

use tonic::{Request, Status};

use crate::context::RequestContext;

pub(super) fn context_of<T>(request: &Request<T>) -> Result<RequestContext, Status> {
    request.extensions().get().cloned().ok_or_else(|| Status::internal("the call has not passed the guards"))
}
