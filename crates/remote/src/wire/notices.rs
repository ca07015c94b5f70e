//! Notices in messages. Their texts stay where 0.1.0 reads them, and their codes go in a list beside those.

use perfscope_core::Notice;

use super::{MergeReply, Profile};

const MAX_CODE_BYTES: usize = 64;

fn add(texts: &mut Vec<String>, codes: &mut Vec<Vec<u8>>, notice: &Notice) {
    codes.resize(texts.len(), Vec::new());
    codes.push(notice.to_bytes(0));
    texts.push(notice.into());
}

fn join<'a>(texts: &'a [String], codes: &'a [Vec<u8>]) -> impl Iterator<Item = Notice> + 'a {
    texts.iter().enumerate().map(|(place, text)| {
        let code = codes.get(place).filter(|code| code.len() <= MAX_CODE_BYTES);
        match code.and_then(|code| Notice::from_bytes(code)).filter(|it| !it.is_progress()) {
            Some(kind) => kind.with_text(text),
            None => Notice::new("fleet_incomplete", text),
        }
    })
}

impl Profile {
    pub(crate) fn add_notice(&mut self, notice: &Notice) {
        add(&mut self.caveats, &mut self.caveat_codes, notice);
    }

    pub(crate) fn notices(&self) -> impl Iterator<Item = Notice> {
        join(&self.caveats, &self.caveat_codes)
    }
}

impl MergeReply {
    pub(crate) fn add_notices(&mut self, notices: impl IntoIterator<Item = Notice>) {
        notices.into_iter().for_each(|notice| add(&mut self.notes, &mut self.note_codes, &notice));
    }

    pub(crate) fn notices(&self) -> impl Iterator<Item = Notice> {
        join(&self.notes, &self.note_codes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_stays_with_its_text_after_caveats_that_have_none() {
        let mut profile = Profile { caveats: vec!["of 0.1.0".into()], ..Profile::default() };
        profile.add_notice(&Notice::loss("agent_killed", "new"));
        let found: Vec<_> =
            profile.notices().map(|it| format!("{} {} {it}", it.code(), it.is_loss())).collect();
        assert_eq!(found, ["fleet_incomplete false of 0.1.0", "agent_killed true new"]);
    }
}
