//! The error of the single flight layers.
