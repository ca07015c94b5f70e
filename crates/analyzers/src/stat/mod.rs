//! Counter readings as tables.
