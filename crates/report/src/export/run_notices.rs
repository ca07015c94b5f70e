//! The notices of a run, kept for the end of an export.

use super::markup::{escape, put};
use crate::Notice;

const MAX_NOTICES: usize = 200;
/// A picture shows this many lines of them; its description has all.
const MAX_LINES: usize = 6;
const LINE_HEIGHT: usize = 16;
const LINE_CHARACTERS: usize = 190;

#[derive(Debug, Default)]
pub(super) struct RunNotices {
    /// Losses come first, so that a full list or a small picture never hides one behind remarks.
    kept: Vec<Notice>,
    left_out: u64,
}

impl RunNotices {
    pub(super) fn add(&mut self, notice: &Notice) {
        if notice.is_progress() || self.has(notice) {
            return;
        }
        let after = self.kept.partition_point(|kept| kept.is_loss() || !notice.is_loss());
        self.kept.insert(after, notice.clone());
        if self.kept.len() > MAX_NOTICES {
            self.kept.pop();
            self.left_out += 1;
        }
    }

    pub(super) fn has(&self, text: &str) -> bool {
        self.kept.iter().any(|kept| kept == text)
    }

    pub(super) fn all(&self) -> Vec<Notice> {
        let more = format!("{} more notices are left out", self.left_out);
        let more = (self.left_out > 0).then(|| Notice::new("too_many_notices", more));
        self.kept.iter().cloned().chain(more).collect()
    }

    /// The room that [`draw`](Self::draw) takes.
    pub(super) fn height(&self) -> usize {
        self.kept.len().min(MAX_LINES) * LINE_HEIGHT
    }

    /// Writes them as lines of an SVG picture, from `top` down.
    pub(super) fn draw(&self, out: &mut String, top: usize) {
        let all = self.all();
        for (number, notice) in all.iter().enumerate() {
            let (code, text) = (escape(notice.code()), escape(notice.as_str()));
            put!(out, r#"<g class="notice" data-code="{code}"><title>{text}</title>"#);
            if number < MAX_LINES {
                let line = match all.len() - number {
                    more @ 2.. if number == MAX_LINES - 1 => {
                        format!("{more} more notices are in this file")
                    }
                    _ => super::flame_svg::fit(notice, LINE_CHARACTERS),
                };
                let y = top + number * LINE_HEIGHT + 8;
                put!(out, r#"<text x="10" y="{y}" style="fill:#9a4a00">{}</text>"#, escape(line));
            }
            out.push_str("</g>\n");
        }
    }
}
