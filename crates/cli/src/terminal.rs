//! The terminal, taken over for a full-screen view and given back as it was.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use perfscope_analyzers::views::{self, Canvas, Key, Line};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use signal_hook::consts::{SIGALRM, SIGQUIT, SIGXCPU};

/// How long the rest of a key's bytes may take to follow its Esc.
const REST_OF_KEY: Duration = Duration::from_millis(25);

/// What has to be put back. There is one terminal, and a command shows one view.
struct Taken {
    keyboard: File,
    modes: Termios,
    leave: &'static str,
    /// Messages would be lost with the screen, so they wait in a file: it, and the real stderr.
    held: Option<(File, OwnedFd)>,
}

static TAKEN: OnceLock<Taken> = OnceLock::new();
static IS_BACK: AtomicBool = AtomicBool::new(false);
static IS_DRAWING: AtomicBool = AtomicBool::new(false);

/// Restores the terminal, and prints what was held back. It allocates nothing and takes no lock, so every way out can call it.
pub(crate) fn give_back() {
    let Some(taken) = TAKEN.get().filter(|_| !IS_BACK.swap(true, Ordering::SeqCst)) else { return };
    // A drawing that is under way would land on the user's own screen.
    for _ in (0..1000).take_while(|_| IS_DRAWING.load(Ordering::SeqCst)) {
        std::thread::sleep(Duration::from_millis(1));
    }
    // A terminal that has gone needs no mending.
    let _ = rustix::io::write(rustix::stdio::stdout(), taken.leave.as_bytes());
    let _ = termios::tcsetattr(&taken.keyboard, OptionalActions::Now, &taken.modes);
    let Some((held, real)) = &taken.held else { return };
    let _ = rustix::stdio::dup2_stderr(real);
    let (mut piece, mut at) = ([0; 1024], 0);
    while let Ok(length @ 1..) = held.read_at(&mut piece, at)
        && let Ok(written @ 1..) = rustix::io::write(real, &piece[..length])
    {
        at += written as u64;
    }
}

/// Columns and lines. A serial line does not know them.
pub(crate) fn size() -> (usize, usize) {
    let size = termios::tcgetwinsize(io::stdout()).ok().filter(|it| it.ws_col > 0 && it.ws_row > 0);
    size.map_or((80, 24), |size| (size.ws_col.into(), size.ws_row.into()))
}

pub(crate) struct Screen {
    /// Set by the signals that end a run.
    stop: Arc<AtomicBool>,
    /// How much of the held messages the view has been given.
    told: u64,
    canvas: Canvas,
}

impl Screen {
    /// `None` unless stdout is a terminal that can show a view, and is ours to take. A launched command shares it.
    pub(crate) fn find(stop: &Arc<AtomicBool>, is_shared: bool) -> Option<Self> {
        let in_background =
            termios::tcgetpgrp(io::stdout()).is_ok_and(|group| group != rustix::process::getpgrp());
        let can_draw = std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        let has_colours = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let canvas = Canvas::new(size(), is_shared, has_colours);
        (io::stdout().is_terminal() && can_draw && !in_background).then(|| Self {
            stop: Arc::clone(stop),
            told: 0,
            canvas,
        })
    }
}

/// In one write, which Rust's line buffer would not promise.
fn send(text: &str) -> io::Result<()> {
    File::from(io::stdout().as_fd().try_clone_to_owned()?).write_all(text.as_bytes())
}

fn is_readable(keyboard: &File, wait: Duration) -> bool {
    let wait = Timespec::try_from(wait).unwrap_or_default();
    poll(&mut [PollFd::new(keyboard, PollFlags::IN)], Some(&wait)) == Ok(1)
}

impl views::Screen for Screen {
    fn open(&mut self) -> io::Result<()> {
        // A launched command may take a key between our poll and our read, so ours must not block.
        let own = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/tty");
        let keyboard =
            own.or_else(|_| io::stdout().as_fd().try_clone_to_owned().map(File::from))?;
        let file = memfd_create("notices", MemfdFlags::CLOEXEC).map(File::from);
        let file =
            file.or_else(|_| tempfile::tempfile()).ok().filter(|_| io::stderr().is_terminal());
        let held = file.zip(io::stderr().as_fd().try_clone_to_owned().ok());
        let mut fatal = signal_hook::iterator::Signals::new([SIGQUIT, SIGALRM, SIGXCPU])?;
        let watch = move || fatal.forever().for_each(crate::analyze::signals::die_of);
        std::thread::Builder::new().name("perfscope-sig".into()).spawn(watch)?;

        let (mut modes, leave) = (termios::tcgetattr(&keyboard)?, self.canvas.leave());
        let taken = TAKEN.get_or_init(|| Taken { keyboard, modes: modes.clone(), leave, held });
        modes.local_modes -=
            LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG | LocalModes::IEXTEN;
        modes.input_modes -= InputModes::IXON;
        modes.special_codes[SpecialCodeIndex::VMIN] = 1;
        termios::tcsetattr(&taken.keyboard, OptionalActions::Now, &modes)?;
        taken.held.iter().try_for_each(|(file, _)| rustix::stdio::dup2_stderr(file))?;
        send(&self.canvas.enter())
    }

    fn size(&self) -> (usize, usize) {
        self.canvas.within(size())
    }

    fn keys(&mut self, mut wait: Duration) -> io::Result<Vec<Key>> {
        let taken = TAKEN.get().filter(|_| !self.stop.load(Ordering::Relaxed));
        let Some(Taken { keyboard, .. }) = taken else { return Ok(vec![Key::Interrupt]) };
        let (mut bytes, mut length) = ([0; 1024], 0);
        while length < bytes.len() && is_readable(keyboard, wait) {
            match (&*keyboard).read(&mut bytes[length..]) {
                Ok(more @ 1..) => length += more,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => break,
                // The terminal has gone.
                _ => return Ok(vec![Key::Interrupt]),
            }
            let is_unfinished = matches!(bytes[..length], [.., 0x1b] | [.., 0x1b, b'[' | b'O']);
            wait = if is_unfinished { REST_OF_KEY } else { Duration::ZERO };
        }
        Ok(Key::decode(&bytes[..length]))
    }

    fn draw(&mut self, lines: &[Line]) -> io::Result<()> {
        let out = self.canvas.draw(lines, size());
        IS_DRAWING.store(true, Ordering::SeqCst);
        let outcome = if IS_BACK.load(Ordering::SeqCst) { Ok(()) } else { send(&out) };
        IS_DRAWING.store(false, Ordering::SeqCst);
        outcome
    }

    fn notices(&mut self) -> Vec<String> {
        let Some((held, _)) = TAKEN.get().and_then(|it| it.held.as_ref()) else {
            return Vec::new();
        };
        let mut bytes = [0; 16 << 10];
        let read = held.read_at(&mut bytes, self.told).unwrap_or(0);
        let whole = bytes[..read].iter().rposition(|&byte| byte == b'\n').map(|last| last + 1);
        let whole = whole.unwrap_or(if read == bytes.len() { read } else { 0 });
        self.told += whole as u64;
        let text = String::from_utf8_lossy(&bytes[..whole]);
        text.lines().map(|line| line.trim_start_matches("perfscope: ").to_owned()).collect()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        give_back();
    }
}
