//! Things the user should be told once.

use rustc_hash::FxHashSet;

use crate::Notice;

/// A run over thousands of broken files must not bury its report.
const MAX_NOTICES: usize = 100;

#[derive(Default)]
pub(crate) struct Notices {
    told: FxHashSet<Notice>,
    pending: Vec<Notice>,
}

impl Notices {
    pub(crate) fn add(&mut self, notice: Notice) {
        // Paths come from traced programs, and notices go to terminals.
        let mut notice = notice.with_text(notice.replace(char::is_control, "\u{fffd}"));
        if self.told.len() >= MAX_NOTICES && !self.told.contains(&notice) {
            let text =
                format!("more than {MAX_NOTICES} notices about symbols; the rest are left out");
            notice = Notice::new("too_many_notices", text);
        }
        if self.told.insert(notice.clone()) {
            self.pending.push(notice);
        }
    }

    pub(crate) fn extend(&mut self, notices: Vec<Notice>) {
        notices.into_iter().for_each(|notice| self.add(notice));
    }

    pub(crate) fn take(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.pending)
    }
}
