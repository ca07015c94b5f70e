//! The browser of `report` and `top` on a screen of your own. This one types three keys, and prints what it is shown.

use std::io;
use std::time::Duration;

use perfscope_analyzers::report::{Report, Summary};
use perfscope_analyzers::samples::{Filter, Gathered, StackText, View};
use perfscope_analyzers::views::{Key, Line, Screen, browse};
use perfscope_core::Error;

struct Printer(std::vec::IntoIter<Key>);

impl Screen for Printer {
    fn size(&self) -> (usize, usize) {
        (60, 9)
    }

    fn keys(&mut self, _wait: Duration) -> io::Result<Vec<Key>> {
        Ok(vec![self.0.next().unwrap_or(Key::Interrupt)])
    }

    #[allow(clippy::print_stdout)]
    fn draw(&mut self, lines: &[Line]) -> io::Result<()> {
        lines.iter().for_each(|line| println!("|{}|", line.text));
        println!();
        Ok(())
    }
}

fn main() -> perfscope_core::Result<()> {
    let folded = b"main;walk;leaf 60\nmain;leaf 30\nmain 10\n";
    let samples = StackText::read(&folded[..], &Filter::default())?.samples;
    let summary = Summary::new(100, 0, 0, 0).table();
    let gathered = Gathered::new("stacks".into(), samples, Report::new(), summary);
    // Open the heaviest path; go down; show the keys.
    let screen = Printer(Key::decode(b"e\x1b[B?").into_iter());
    let annotate = |_| Err(Error::input("folded stacks have no addresses"));
    browse(&gathered, Filter::default(), View::default(), screen, annotate)
}
