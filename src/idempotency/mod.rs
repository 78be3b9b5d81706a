//! Work that runs once for each key.
