//! Token buckets, and the layers that refuse or pace calls with them.
