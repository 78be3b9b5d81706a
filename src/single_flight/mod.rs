//! One execution for concurrent calls with the same key.
