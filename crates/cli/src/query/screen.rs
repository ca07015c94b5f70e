//! The terminal, taken over for a full-screen view and given back as it was.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use ratatui::crossterm::event::{self, Event};
use ratatui::crossterm::style::{Attribute, Print, SetAttribute};
use ratatui::crossterm::terminal::{self, Clear, ClearType};
use ratatui::crossterm::{cursor, execute, queue};

pub(super) struct Screen {
    /// Whether there is a keyboard to read.
    is_raw: bool,
    /// Messages would be lost with the screen, so they wait in a file: it, and the real stderr.
    held_messages: Option<(File, OwnedFd)>,
}

impl Screen {
    /// Whether stdout is a terminal that can show a view, and is ours to take.
    pub(super) fn is_available() -> bool {
        let in_background = rustix::termios::tcgetpgrp(io::stdout())
            .is_ok_and(|group| group != rustix::process::getpgrp());
        io::stdout().is_terminal()
            && !in_background
            && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
    }

    pub(super) fn open() -> io::Result<Self> {
        let mut screen = Self { is_raw: terminal::enable_raw_mode().is_ok(), held_messages: None };
        if io::stderr().is_terminal()
            && let Ok(file) = tempfile::tempfile()
        {
            let real = io::stderr().as_fd().try_clone_to_owned()?;
            rustix::stdio::dup2_stderr(&file)?;
            screen.held_messages = Some((file, real));
        }
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )?;
        Ok(screen)
    }

    /// Columns and lines. A serial line does not know them.
    pub(super) fn size(&self) -> (usize, usize) {
        let size = rustix::termios::tcgetwinsize(io::stdout()).ok();
        let size = size.filter(|size| size.ws_col > 0 && size.ws_row > 0);
        size.map_or((80, 24), |size| (size.ws_col.into(), size.ws_row.into()))
    }

    /// A key or a change of size, if one is waiting.
    pub(super) fn input(&self) -> io::Result<Option<Event>> {
        (self.is_raw && event::poll(Duration::ZERO)?).then(event::read).transpose()
    }

    /// Replaces the screen. Every line is written, which also mends what a traced command has printed over.
    pub(super) fn draw<'a>(&self, lines: impl Iterator<Item = (&'a str, bool)>) -> io::Result<()> {
        let (width, height) = self.size();
        let mut out = Vec::new();
        for (number, (text, is_bar)) in (0..height as u16).zip(lines) {
            queue!(out, cursor::MoveTo(0, number), Clear(ClearType::CurrentLine))?;
            if is_bar {
                let text = Print(format!("{text:width$.width$}"));
                queue!(
                    out,
                    SetAttribute(Attribute::Reverse),
                    text,
                    SetAttribute(Attribute::Reset)
                )?;
            } else {
                queue!(out, Print(format!("{text:.width$}")))?;
            }
        }
        let mut stdout = io::stdout().lock();
        stdout.write_all(&out).and_then(|()| stdout.flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // A terminal that has gone needs no mending.
        let _ = execute!(
            io::stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        if self.is_raw {
            let _ = terminal::disable_raw_mode();
        }
        if let Some((mut file, real)) = self.held_messages.take() {
            let mut messages = Vec::new();
            let _ = rustix::stdio::dup2_stderr(real);
            let _ = file.rewind().and_then(|()| file.read_to_end(&mut messages));
            let _ = io::stderr().write_all(&messages);
        }
    }
}
