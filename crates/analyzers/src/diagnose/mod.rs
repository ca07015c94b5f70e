//! Where the wall-clock time went.
