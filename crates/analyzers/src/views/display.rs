//! The screen that a view draws on.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use perfscope_core::{Error, Result};

use super::Key;
use crate::render::{fitted, printable};

/// The newest notices that a view can list. The screen keeps all.
const MAX_NOTICES: usize = 200;

/// How a [`Line`] stands out.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Style {
    /// Not at all.
    Plain,
    /// The top line.
    Title,
    /// The names of columns.
    Headings,
    /// The selection, or another bar across the screen.
    Bar,
    /// A share of 5% or more.
    Hot,
    /// A share of 0.5% or more.
    Warm,
    /// A notice.
    Warning,
    /// What matters less.
    Faint,
}

impl Style {
    pub(super) fn of_share(share: f64) -> Self {
        match share {
            0.05.. => Self::Hot,
            0.005.. => Self::Warm,
            _ => Self::Plain,
        }
    }
}

/// One line of a [`Screen`].
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Line {
    /// Text that a terminal will only show.
    pub text: String,
    /// How it stands out.
    pub style: Style,
}

impl Line {
    pub(super) fn new(style: Style, text: impl Into<String>) -> Self {
        Self { text: text.into(), style }
    }
}

/// A terminal, or anything that stands for one. Dropping it gives the terminal back.
pub trait Screen: Send {
    /// Takes the terminal over. A run that is refused never calls it.
    fn open(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Its columns and lines, as they are now.
    fn size(&self) -> (usize, usize);

    /// The keys that have been pressed. If there are none, it waits for one up to this long.
    fn keys(&mut self, wait: Duration) -> io::Result<Vec<Key>>;

    /// Replaces what it shows. The lines are as many and as wide as its size.
    fn draw(&mut self, lines: &[Line]) -> io::Result<()>;

    /// The notices that have been given since the last call, and that the view would hide.
    fn notices(&mut self) -> Vec<String> {
        Vec::new()
    }
}

fn terminal_error(cause: io::Error) -> Error {
    Error::io("use the terminal", cause)
}

/// An open screen, with what every view has: its size, the keys that wait, and notices.
pub(super) struct Display {
    screen: Box<dyn Screen>,
    pub(super) width: usize,
    pub(super) height: usize,
    keys: VecDeque<Key>,
    pub(super) notices: Vec<String>,
    is_stale: bool,
}

impl Display {
    pub(super) fn open(mut screen: Box<dyn Screen>) -> Result<Self> {
        screen.open().map_err(terminal_error)?;
        let (width, height) = screen.size();
        Ok(Self {
            screen,
            width,
            height,
            keys: VecDeque::new(),
            notices: Vec::new(),
            is_stale: true,
        })
    }

    pub(super) fn key(&mut self, wait: Duration) -> Result<Option<Key>> {
        if self.keys.is_empty() {
            self.keys.extend(self.screen.keys(wait).map_err(terminal_error)?);
        }
        self.is_stale |= !self.keys.is_empty();
        Ok(self.keys.pop_front())
    }

    pub(super) fn add_notice(&mut self, text: &str) {
        let text = printable(text.as_bytes());
        self.notices.retain(|earlier| *earlier != text);
        self.notices.push(text);
        self.notices.drain(..self.notices.len().saturating_sub(MAX_NOTICES));
        self.is_stale = true;
    }

    pub(super) fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// Whether it is time to draw: something has changed, and no key waits.
    pub(super) fn is_due(&mut self) -> bool {
        self.screen.notices().iter().for_each(|text| self.add_notice(text));
        let size = self.screen.size();
        self.is_stale |= size != (self.width, self.height);
        (self.width, self.height) = size;
        self.is_stale && self.keys.is_empty()
    }

    /// A line with the latest notice, if there is one and room for it.
    pub(super) fn notice_line(&self) -> Option<Line> {
        let latest = self.notices.last().filter(|_| self.height >= 10)?;
        Some(Line::new(
            Style::Warning,
            format!("notice {} (n shows all): {latest}", self.notices.len()),
        ))
    }

    /// Draws `top` from the first line down, and `bottom` up to the last.
    pub(super) fn show(&mut self, mut top: Vec<Line>, bottom: Vec<Line>) -> Result<()> {
        top.resize(self.height.saturating_sub(bottom.len()), Line::new(Style::Plain, ""));
        top.extend(bottom);
        top.truncate(self.height);
        top.iter_mut().for_each(|line| line.text = fitted(line.text.trim_end(), self.width));
        self.is_stale = false;
        self.screen.draw(&top).map_err(terminal_error)
    }
}
