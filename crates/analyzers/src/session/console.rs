//! The person who watches a run.

use perfscope_core::Notice;

/// Shows notices as they come. Any `FnMut(&Notice)` is one.
pub trait Console {
    /// Shows one.
    fn tell(&mut self, notice: &Notice);

    /// The notices that the program has itself given since the last call, for JSON, CSV and exports to keep too.
    fn take_own_notices(&mut self) -> Vec<Notice> {
        Vec::new()
    }

    /// Results are about to reach a terminal, so a progress bar should make way.
    fn make_way(&mut self) {}
}

impl<F: FnMut(&Notice)> Console for F {
    fn tell(&mut self, notice: &Notice) {
        self(notice);
    }
}
