//! Layers for hyper, reqwest and tonic clients.
