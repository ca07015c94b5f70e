//! Finding one's way: `--help` by question, and our command lines for the names of other tools.

use std::fmt::Write;

use clap::error::{ContextKind, ErrorKind};
use perfscope_analyzers::render::wrapped;

use crate::failure::Failure;

/// Each question, and the commands that answer it.
const QUESTIONS: [(&str, &str); 11] = [
    ("Why is it slow, and where do I start?", "diagnose doctor demo"),
    ("Where does the CPU time go?", "top profile cpu-util oncpu"),
    ("What does it wait for?", "offcpu task-state rundelay locks sched-migrate sched"),
    ("Which calls and requests are slow?", "syscalls trace blktrace multi-trace nested-trace"),
    ("Where does the memory go?", "kmemleak kmemprof page-faults"),
    (
        "What happens, and how often?",
        "list stat percpu-stat hrcount hrtimer num-dist sql python expr event-care",
    ),
    ("What happened earlier?", "record report annotate diff script"),
    (
        "What goes on inside a program, or the kernel?",
        "probe usdt breakpoint ftrace irq-off watchdog misc kcore",
    ),
    (
        "What do the hardware and the guests do?",
        "hwstat llcstat tlbstat ldlat-loads ldlat-stores split-lock amd-pcm kvm-exit bpf:kvm_exit kvmmmu",
    ),
    ("Where does a fleet's CPU time go?", "agent collector task"),
    (
        "How do I name addresses, or set up my shell?",
        "symbolize symbols buildid completions man-pages",
    ),
];
const OTHER_TOOLS: &str = include_str!("other_tools.txt");
/// Where the descriptions of commands begin.
const MARGIN: usize = 17;

/// Has `--help` list the commands by question. One that no question has comes last, and fails a test.
pub(crate) fn group_commands(all: clap::Command) -> clap::Command {
    let (heading, literal) = (all.get_styles().get_header(), all.get_styles().get_literal());
    let width = crate::terminal::size().0.clamp(60, 110) - MARGIN;
    let mut left: Vec<_> = all.get_subcommands().filter(|it| !it.is_hide_set()).collect();
    let names: Vec<_> = left.iter().map(|command| command.get_name()).collect();
    let (rest, mut text) = (names.join(" "), String::from("{about}\n\n{usage-heading} {usage}\n"));
    for (question, names) in QUESTIONS.into_iter().chain([("What else is there?", rest.as_str())]) {
        let take = |name| Some(left.remove(left.iter().position(|it| it.get_name() == name)?));
        // Writing to a string cannot fail.
        for (number, command) in names.split(' ').filter_map(take).enumerate() {
            if number == 0 {
                let _ = writeln!(text, "\n{heading}{question}{heading:#}");
            }
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            let about = wrapped(&about, width).join(&format!("\n{:MARGIN$}", ""));
            let _ = writeln!(text, "  {literal}{:14}{literal:#} {about}", command.get_name());
        }
    }
    let _ = write!(
        text,
        "\n{heading}Options:{heading:#}\n{{options}}\n\n`perfscope COMMAND --help` lists a command's options. Type the name of a tool\n\
         of perf, bcc or bpftrace, as in `perfscope biolatency`, to see its line here.\n"
    );
    all.help_template(text)
}

/// Our command lines, if clap's complaint is about a command that is another tool's.
pub(crate) fn for_other_tool(complaint: &clap::Error) -> Option<Failure> {
    let typed = complaint.get(ContextKind::InvalidSubcommand)?.to_string();
    let is_first = std::env::args_os().nth(1).is_some_and(|word| word == typed.as_str());
    // Distributions, bpftrace and perf's manual add these to the names.
    let endings = ["-bpfcc", "-perf", ".bt", ".py"].into_iter();
    let name = endings.fold(typed.trim_start_matches("perf-"), str::trim_end_matches);
    let (purpose, lines) = OTHER_TOOLS.split("\n\n").skip(1).find_map(|entry| {
        let (names, rest) = entry.split_once(": ")?;
        rest.split_once('\n').filter(|_| names.split(' ').any(|known| known == name))
    })?;
    let lines: String =
        lines.lines().map(|line| format!("\n  perfscope {}", line.trim())).collect();
    (is_first && complaint.kind() == ErrorKind::InvalidSubcommand)
        .then(|| Failure::usage(format!("`{typed}` is not a command here. {purpose}:{lines}")))
}
