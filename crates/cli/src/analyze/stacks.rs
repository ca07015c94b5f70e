//! The options for taking stacks and naming their frames.

use std::ffi::OsString;
use std::path::PathBuf;

use perfscope_analyzers::StackOptions;
use perfscope_symbols::{Symbolizer, SymbolizerBuilder};

use crate::values::{CallGraph, call_graph};

#[derive(clap::Args, Default)]
pub(crate) struct StackArgs {
    /// Take stacks
    #[arg(short = 'g', help_heading = "Stacks")]
    pub(crate) take_stacks: bool,
    /// Take stacks, by fp[,DEPTH], dwarf[,BYTES] or lbr
    #[arg(long, value_name = "METHOD", num_args = 0..=1, require_equals = true, value_parser = |text: &str| call_graph(text, None), help_heading = "Stacks")]
    pub(crate) call_graph: Option<Option<CallGraph>>,
    /// Include user frames
    #[arg(long, overrides_with = "no_user_callchain", help_heading = "Stacks")]
    user_callchain: bool,
    /// Leave user frames out
    #[arg(long, help_heading = "Stacks")]
    no_user_callchain: bool,
    /// Include kernel frames
    #[arg(long, overrides_with = "no_kernel_callchain", help_heading = "Stacks")]
    kernel_callchain: bool,
    /// Leave kernel frames out
    #[arg(long, help_heading = "Stacks")]
    no_kernel_callchain: bool,
    /// Take stacks with user frames, which include Python's functions
    #[arg(long, help_heading = "Stacks")]
    python_callchain: bool,
    /// Show only native frames, and none of Python or another runtime
    #[arg(long, conflicts_with = "python_callchain", help_heading = "Stacks")]
    no_language_frames: bool,
    /// Keep an interpreter's own loop and calls among its language's frames
    #[arg(long, conflicts_with = "no_language_frames", help_heading = "Stacks")]
    interpreter_frames: bool,
    /// Show inlined functions as frames of their own
    #[arg(long, overrides_with = "no_inline", help_heading = "Stacks")]
    pub(crate) inline: bool,
    /// Count inlined code with the function that holds it (the default)
    #[arg(long, help_heading = "Stacks")]
    no_inline: bool,
    /// Look for binaries and debug files under this folder
    #[arg(long, value_name = "DIR", value_parser = StackArgs::folder, help_heading = "Stacks")]
    pub(crate) symfs: Option<PathBuf>,
}

impl StackArgs {
    /// Parses `--symfs`. A mistyped folder would pass for one that lacks the files.
    pub(crate) fn folder(text: &str) -> Result<PathBuf, &'static str> {
        Some(PathBuf::from(text)).filter(|path| path.is_dir()).ok_or("there is no such folder")
    }

    pub(crate) fn file(text: &str) -> Result<PathBuf, &'static str> {
        Some(PathBuf::from(text)).filter(|path| path.exists()).ok_or("there is no such file")
    }

    pub(crate) fn are_asked_for(&self) -> bool {
        self.take_stacks || self.call_graph.is_some() || self.python_callchain
    }

    pub(crate) fn options(&self) -> StackOptions {
        let choice = |yes: bool, no: bool| (yes || no).then_some(yes);
        let mut options = StackOptions::default();
        options.python = self.python_callchain;
        options.native_only = self.no_language_frames;
        options.interpreter = self.interpreter_frames;
        options.unwind = self.call_graph.flatten().map(|method| method.unwind);
        options.max_depth = self.call_graph.flatten().and_then(|method| method.max_depth);
        options.user = choice(self.user_callchain, self.no_user_callchain);
        options.kernel = choice(self.kernel_callchain, self.no_kernel_callchain);
        options
    }

    pub(crate) fn symbols(&self) -> SymbolizerBuilder {
        self.symfs.iter().fold(Symbolizer::builder().inlines(self.inline), SymbolizerBuilder::symfs)
    }
}

/// `--call-graph` takes the next word only if that names a method; clap needs the two joined to know.
pub(crate) fn join_call_graph_method(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let is_method = |word: &OsString| {
        matches!(
            word.to_str().and_then(|word| word.split(',').next()),
            Some("fp" | "dwarf" | "lbr")
        )
    };
    let (mut words, mut joined) = (words.peekable(), Vec::new());
    while let Some(mut word) = words.next_if(|word| word != "--") {
        if let Some(method) = words.next_if(|next| word == "--call-graph" && is_method(next)) {
            word.push("=");
            word.push(method);
        }
        joined.push(word);
    }
    joined.extend(words);
    joined
}
