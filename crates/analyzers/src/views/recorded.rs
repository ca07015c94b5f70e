//! The browser of `report`.

use perfscope_core::Result;

use super::Screen;
use super::browser::{Browser, Choices, Leave};
use super::display::Display;
use crate::render::printable;
use crate::report::{Item, Report};
use crate::samples::{Filter, Gathered, View};

/// Shows the call trees of the samples that `filter` chose, until the user quits.
///
/// `annotate` gives the report of [`Annotate`](crate::samples::Annotate) for a narrower filter, when the user asks for it.
pub fn browse(
    gathered: &Gathered,
    filter: Filter,
    view: View,
    screen: impl Screen + 'static,
    mut annotate: impl FnMut(Filter) -> Result<Report>,
) -> Result<()> {
    let mut display = Display::open(Box::new(screen))?;
    for item in &gathered.remarks.items {
        if let Item::Note(text) = item {
            display.add_notice(text);
        }
    }
    let mut choices = Choices::new(view, filter, false);
    // A long path would push the rest of the title off the screen.
    let is_path = gathered.name.starts_with(['/', '.']);
    let name = gathered.name.rsplit('/').find(|part| is_path && !part.is_empty());
    let name = printable(name.unwrap_or(&gathered.name).as_bytes());
    for samples in gathered.samples.iter().filter(|samples| samples.shown().samples > 0).cycle() {
        let title = format!("{name}: {}", choices.view.title(samples));
        let leave = Browser::new(samples, title, &mut choices, &mut annotate)
            .run(&mut display, || false)?;
        if matches!(leave, Leave::Quit) {
            break;
        }
    }
    Ok(())
}
