//! Reports as files for other viewers.
