//! What a device must do to run a model.
