//! The types that every one of a device's jobs works on.

/// What a device holds in its memory.
pub trait Tensors {
    /// A weight `[outputs, inputs]`, in whatever packing and precision suits the device.
    type Matrix;
    /// A weight `[width]`.
    type Vector;
    /// Activations `[rows, width]`. An operation's output has as many rows as its input.
    type Buffer;
    /// A layer's experts, and the rule that chooses among them.
    type Experts;
    /// A recurrent layer's small weights, and its states.
    type DeltaNet;
}
