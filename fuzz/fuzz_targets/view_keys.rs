//! Any bytes from a terminal of any size: the browser does not panic, and fills the screen exactly.
#![no_main]

use std::io;
use std::time::Duration;

use perfscope_analyzers::render::width_of;
use perfscope_analyzers::report::{Report, Summary};
use perfscope_analyzers::samples::{Filter, Gathered, StackText, View};
use perfscope_analyzers::views::{Key, Line, Screen, browse};

struct Typist {
    size: (usize, usize),
    keys: std::vec::IntoIter<Key>,
}

impl Screen for Typist {
    fn size(&self) -> (usize, usize) {
        self.size
    }

    fn keys(&mut self, _wait: Duration) -> io::Result<Vec<Key>> {
        Ok(vec![self.keys.next().unwrap_or(Key::Interrupt)])
    }

    fn draw(&mut self, lines: &[Line]) -> io::Result<()> {
        assert_eq!(lines.len(), self.size.1);
        assert!(lines.iter().all(|line| width_of(&line.text) == self.size.0));
        assert!(lines.iter().all(|line| !line.text.contains(char::is_control)));
        Ok(())
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [width, height, typed @ ..] = bytes else { return };
    let folded = "main;walk;walk;漢字 60\nmain;漢字 30\nmain;\x1b[2J 10\n";
    let samples = StackText::read(folded.as_bytes(), &Filter::default()).unwrap().samples;
    let summary = Summary::new(100, 0, 0, 0).table();
    let gathered = Gathered::new("stacks".into(), samples, Report::new(), summary);
    let size = (usize::from(*width), usize::from(*height % 32));
    let screen = Typist { size, keys: Key::decode(typed).into_iter() };
    browse(&gathered, Filter::default(), View::default(), screen, |_| Ok(Report::new())).unwrap();
});
