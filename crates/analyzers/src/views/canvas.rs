//! The bytes that put a view on a terminal, and take it away.

use std::fmt::Write;

use super::{Line, Style};

/// The lines above a view in which another program's output scrolls.
const SHARED_LINES: usize = 4;
/// A terminal with fewer lines has none to spare.
const FEWEST_TO_SHARE: usize = 12;

/// The part of an ANSI terminal that a view covers. A [`Screen`](super::Screen) writes what its methods give.
#[derive(Clone, Copy, Debug)]
pub struct Canvas {
    /// The lines above the view.
    above: usize,
    /// The terminal's columns and lines at the last drawing.
    size: (usize, usize),
    has_colours: bool,
}

impl Canvas {
    /// For a terminal of so many columns and lines. If it `is_shared` with a launched command, that prints in the top
    /// lines, and from there scrolls into the terminal's history. So it keeps its terminal, and none of its output is lost.
    pub fn new(size: (usize, usize), is_shared: bool, has_colours: bool) -> Self {
        let above = if is_shared && size.1 >= FEWEST_TO_SHARE { SHARED_LINES } else { 0 };
        Self { above, size, has_colours }
    }

    /// What the view has of a terminal of this size.
    pub fn within(&self, (columns, lines): (usize, usize)) -> (usize, usize) {
        (columns, lines.saturating_sub(self.above))
    }

    /// Hides the cursor, and makes room: on the other screen, or by scrolling.
    pub fn enter(&self) -> String {
        let (above, lines) = (self.above, self.within(self.size).1);
        match above {
            0 => "\x1b[?1049h\x1b[?25l".into(),
            _ => format!("{}\x1b[{lines}A\x1b7\x1b[1;{above}r\x1b8\x1b[?25l", "\n".repeat(lines)),
        }
    }

    /// Undoes [`enter`](Self::enter).
    pub fn leave(&self) -> &'static str {
        match self.above {
            0 => "\x1b[m\x1b[?25h\x1b[?1049l",
            // From the line after the shared ones: cleared from its corner, a screen may go to the history first.
            _ => "\x1b7\x1b[r\x1b[5;1H\x1b[J\x1b8\x1b[?25h",
        }
    }

    /// Shows these lines on a terminal that now has this size. One write must take it all, or others' output may cut in.
    pub fn draw(&mut self, lines: &[Line], size: (usize, usize)) -> String {
        let (mut out, above) = (String::new(), self.above);
        // A terminal forgets its scrolling region when it is resized, and may pull lines back from its history.
        if std::mem::replace(&mut self.size, size) != size && above > 0 {
            out = format!("\x1b7\x1b[r\x1b8\x1b[J{}", self.enter());
        }
        out += "\x1b7\x1b[m\x1b[?7l";
        for (number, line) in (above + 1..).zip(lines) {
            let (code, text) = match (line.style, line.text.trim_end()) {
                (Style::Bar, _) => (7, line.text.as_str()),
                (Style::Title, text) => (1, text),
                (Style::Faint, text) => (2, text),
                (Style::Headings, text) => (4, text),
                (Style::Hot, text) if self.has_colours => (31, text),
                (Style::Warm, text) if self.has_colours => (32, text),
                (Style::Warning, text) if self.has_colours => (33, text),
                (_, text) => (0, text),
            };
            // Writing to a string cannot fail.
            let _ = write!(out, "\x1b[{number};1H\x1b[2K\x1b[{code}m{text}\x1b[m");
        }
        out + "\x1b[?7h\x1b8"
    }
}
