//! `top` on a pseudo-terminal, which `script` provides.

use std::io::Write;

use perfscope_testkit::{Run, Running, require, wait_until};

use crate::query::planted::{SEEK, seeker};

const HOME: &str = "\x1b[1;1H";
const LEAVE: &str = "\x1b[?1049l";

fn top_on_terminal(options: &str) -> Running {
    let line = format!(
        "stty rows 6 cols 90; before=$(stty -g); \
         \"$PERFSCOPE\" top -e '{SEEK}//key=fd/top-by=offset/top-add=1/' {options} -- \"$SEEKER\" 1001 wait; \
         echo status $?; test $before = $(stty -g) && echo restored"
    );
    let run = Run::new("script")
        .args(["-qefc", &line, "/dev/null"])
        .env("SHELL", "/bin/sh")
        .env("TERM", "xterm");
    run.env("PERFSCOPE", env!("CARGO_BIN_EXE_perfscope"))
        .env("SEEKER", seeker())
        .pipe_stdin()
        .spawn()
}

/// The lines of the last whole frame, with their words joined by single spaces.
fn frame(running: &Running) -> Vec<String> {
    let stdout = running.stdout();
    let frame = stdout.rsplit(HOME).find(|frame| frame.contains("scroll")).unwrap_or_default();
    let text = |line: &str| {
        let pieces = line.split('\x1b').skip(1);
        let text: String = pieces
            .map(|piece| {
                piece.split_once(|c: char| c.is_ascii_alphabetic()).map_or("", |(_, text)| text)
            })
            .collect();
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    frame.split("\x1b[2K").skip(1).map(|line| text(&format!("\x1b[m{line}"))).collect()
}

#[test]
fn the_view_sorts_scrolls_and_gives_the_terminal_back() {
    require!(tracepoint(SEEK), program("cc"), program("script"));
    let mut running = top_on_terminal("");
    let mut keyboard = running.take_stdin();
    running.wait_for_stdout("q quit");
    for (keys, expected) in [
        ("t", ["FD OFFSET 1", "700 125500 251", "703 125250 250", "702 125000 250"]),
        ("1", ["*FD OFFSET 1", "703 125250 250", "702 125000 250", "701 124750 250"]),
        ("j", ["*FD OFFSET 1", "702 125000 250", "701 124750 250", "700 125500 251"]),
        ("\x1b[Cr", ["FD *OFFSET 1", "701 124750 250", "702 125000 250", "703 125250 250"]),
    ] {
        keyboard.write_all(keys.as_bytes()).unwrap();
        wait_until(&format!("the view to show {expected:?}"), || {
            frame(&running).get(1..5).is_some_and(|rows| rows == expected)
        });
    }
    assert!(frame(&running)[0].contains("sample 1001 events"), "{:?}", frame(&running));
    keyboard.write_all(b"?").unwrap();
    running.wait_for_stdout("Reverse the order");
    keyboard.write_all(b"qq").unwrap();
    let stdout = running.wait_for_stdout("restored");
    let after = stdout.rsplit_once(LEAVE).unwrap().1;
    assert!(
        after.contains("sample 1001 events")
            && after.contains("124750")
            && after.contains("status 0"),
        "{after}"
    );
}

#[test]
fn ctrl_c_ends_the_view_and_stdio_never_opens_it() {
    require!(tracepoint(SEEK), program("cc"), program("script"));
    let mut running = top_on_terminal("-i 50");
    let mut keyboard = running.take_stdin();
    running.wait_for_stdout("700");
    keyboard.write_all(b"\x03").unwrap();
    assert!(running.wait_for_stdout("restored").rsplit_once(LEAVE).unwrap().1.contains("status 0"));

    let plain = top_on_terminal("--stdio -N 1001").wait_for_stdout("restored");
    assert!(plain.contains("125500") && !plain.contains('\x1b'), "{plain}");
}
