//! The interactive trees, in a real terminal.

use perfscope_testkit::{Workload, perfscope, require, scratch};

use crate::report::terminal::Terminal;
use crate::report::write;

#[test]
fn trees_open_turn_and_are_searched() {
    require!(program("tmux"));
    let folder = scratch();
    let stacks = write(folder.path(), "stacks", "main;walk;leaf 60\nmain;leaf 30\nmain 10\n");
    let terminal = Terminal::run("report -i", stacks);
    terminal.expect("", "100.00% 10.00% + main|90.00% 90.00% + leaf|60.00% 0.00% + walk");
    terminal.expect("e", "- main|60.00% - walk|60.00% - leaf|30.00% + leaf|90.00% 90.00% + leaf");
    terminal.expect("Enter Down c r", "90.00% 90.00% - leaf|66.67% + walk|33.33% + main");
    terminal.expect("?", "|a Annotate the function|");
    terminal.expect("q a", "is text; this needs the recording itself");
    terminal.expect("q / w a Enter", "symbol|60.00% 0.00% + walk||");
    terminal.expect("Escape", "10.00% + main|90.00% 90.00% - leaf");
    terminal.ends("q", 0);
}

#[test]
fn columns_line_up_with_wide_and_long_names_at_any_size() {
    require!(program("tmux"));
    let folder = scratch();
    let sample = |comm: &str, symbol: &str, module: &str| {
        format!("{comm} 7 1.000000: 1 cycles:\n\t1000 {symbol}+0x1 (/lib/{module})\n\n")
    };
    let text = sample("漢字", "first", "a.so").repeat(3)
        + &sample("server", "second", &"長".repeat(30)).repeat(2)
        + &sample("x", &format!("third{}", "字".repeat(60)), "libc.so.6");
    let terminal = Terminal::run("report -i", write(folder.path(), "script", text));
    let expected = "\
children     self    comm    module             symbol
  50.00%   50.00%  + 漢字    a.so               first
  33.33%   33.33%  + server  長長長長長長長..   second
  16.67%   16.67%  + x       libc.so.6          third字字字字字字字字字字字字..
";
    terminal.until("", |screen| screen.contains(expected));
    terminal.tmux("resize-window -x 60 -y 4").success();
    terminal.expect("End", "symbol|16.67% 16.67% + x libc.so.6 third字字字字字..|? keys");
    terminal.tmux("resize-window -x 3 -y 1").success();
    terminal.until("Home Enter ? q", |screen| screen.lines().count() == 1);
    terminal.tmux("resize-window -x 80 -y 24").success();
    terminal.until("Enter", |screen| screen.contains(expected));
}

#[test]
fn a_annotates_the_selected_function() {
    require!(root(), program("tmux"), program("cc"));
    let source = "#include <sys/mman.h>
        volatile char *memory;
        void touch(void) {
            for (long page = 0; page < 700; page++)
                memory[page << 16] = 42;
        }
        int main(void) {
            memory = mmap(0, 1 << 26, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            madvise((void *)memory, 1 << 26, MADV_NOHUGEPAGE);
            touch();
        }";
    let (folder, program) = (scratch(), Workload::c("toucher", source).flag("-O0").build());
    let data = folder.path().join("perf.data");
    perfscope!("record", "-e", "faults:u", "-c", "1", "-o", data, "--", program).success();
    let terminal = Terminal::run("report -i", data);
    terminal.expect("", "+ toucher toucher touch|");
    let screen = terminal.expect("a", "|100.00% 700 ");
    assert!(screen.starts_with("touch in toucher: 700 samples"), "{screen}");
    assert!(screen.contains("toucher.c:5  memory[page << 16] = 42;"), "{screen}");
    terminal.expect("q", "+ toucher toucher touch|");
    terminal.ends("C-c", 0);
}
