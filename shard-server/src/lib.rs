//! The step service and the model graphs.
