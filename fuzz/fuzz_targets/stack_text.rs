//! `perf script` text and folded stacks: no panic, and no sample is lost on the way to a table.
#![no_main]

use perfscope_analyzers::samples::{Filter, Label, Ranking, SortKey, StackText, TreeOptions, View};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(text) = StackText::read(data, &Filter::default()) else { return };
    let mut ranked = 0u64;
    for samples in &text.samples {
        let ranking = Ranking::new(samples, &[SortKey::Comm, SortKey::Symbol]);
        ranked = ranking.entries().iter().fold(ranked, |sum, e| sum.saturating_add(e.own.samples));
    }
    assert_eq!(ranked, text.read);

    let mut view = View::default();
    (view.tree, view.labels) = (Some(TreeOptions::default()), vec![Label::Tid, Label::Kernel]);
    view.report(&text.samples);
    let _ = view.diff(&text.samples, &text.samples);
});
