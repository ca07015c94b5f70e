//! Any recording as a source, with its format found from its content.
