//! `trace` beside strace. Both watch one and the same run, so even addresses and ids have to agree.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::Path;

use perfscope_testkit::{Run, perfscope, require, scratch};

/// A call's name, its arguments, and what follows ` = `.
type Call = (String, Vec<String>, String);

/// The items of a list that has been opened, and what follows its closing bracket.
fn split(text: &str) -> (Vec<String>, &str) {
    let (mut items, mut start, mut depth) = (Vec::new(), 0, 0);
    let (mut is_quoted, mut is_escaped) = (false, false);
    for (at, c) in text.char_indices() {
        match c {
            _ if std::mem::take(&mut is_escaped) => {}
            '\\' => is_escaped = true,
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' if depth > 0 => depth -= 1,
            ',' | ')' | ']' | '}' if depth == 0 => {
                items.extend(
                    Some(text[start..at].trim().to_owned()).filter(|item| !item.is_empty()),
                );
                if c != ',' {
                    return (items, &text[at + 1..]);
                }
                start = at + 1;
            }
            _ => {}
        }
    }
    panic!("no end in {text}")
}

fn parse(line: &str) -> Call {
    let (name, rest) = line.split_once('(').unwrap_or_else(|| panic!("no call: {line}"));
    let (arguments, rest) = split(rest);
    let result = rest.trim_start().trim_start_matches("= ");
    // What follows is strace's comment, or our time.
    let end = [" (", " <"].iter().filter_map(|mark| result.find(mark)).min();
    let end = result.rfind("> <").map(|at| at + 1).or(end).unwrap_or(result.len());
    (name.into(), arguments, result[..end].into())
}

fn integer(text: &str) -> Option<i64> {
    match text.strip_prefix("0x") {
        _ if text == "NULL" => Some(0),
        Some(digits) => u64::from_str_radix(digits, 16).ok().map(|number| number as i64),
        None => text.parse().ok(),
    }
}

/// The bytes of a string, in the escapes of either tool.
fn unquote(text: &str) -> Option<Vec<u8>> {
    let (mut rest, mut bytes) =
        (text.trim_end_matches("...").strip_prefix('"')?.strip_suffix('"')?, Vec::new());
    while let Some((plain, escape)) = rest.split_once('\\') {
        bytes.extend(plain.bytes());
        let octal = escape.bytes().take(3).take_while(|digit| (b'0'..b'8').contains(digit)).count();
        let (byte, length) = match escape.as_bytes()[0] {
            b'x' => (u8::from_str_radix(&escape[1..3], 16).ok()?, 3),
            _ if octal > 0 => (u8::from_str_radix(&escape[..octal], 8).ok()?, octal),
            letter => {
                (b"tnvfr".iter().position(|&it| it == letter).map_or(letter, |at| 9 + at as u8), 1)
            }
        };
        bytes.push(byte);
        rest = &escape[length..];
    }
    bytes.extend(rest.bytes());
    Some(bytes)
}

/// strace's `sockaddr`, as we would write it.
fn address(theirs: &str) -> Option<String> {
    let after = |mark: &str, end: char| theirs.split_once(mark)?.1.split(end).next();
    let inet = || Some(format!("{}:{}", after("inet_addr(\"", '"')?, after("htons(", ')')?));
    inet().or_else(|| after("sun_path=\"", '"').map(Into::into))
}

fn agree(ours: &str, theirs: &str) -> bool {
    let theirs = theirs.split(" /* ").next().unwrap_or_default();
    let sorted =
        |text: &str| text.split('|').map(str::to_owned).collect::<std::collections::BTreeSet<_>>();
    let is_compound = |text: &str| text.starts_with(['{', '[', '"', '~']);
    if ours == theirs
        || sorted(ours) == sorted(theirs)
        || ours == "AT_FDCWD" && theirs.starts_with("AT_FDCWD<")
    {
        true
    } else if let Some((number, _)) =
        theirs.split_once("<socket:[").filter(|_| !is_compound(theirs))
    {
        // With -y, strace gives a socket's inode and not its ends.
        ours == number || ours.starts_with(&format!("{number}<")) && ours.ends_with("]>")
    } else if let (Some(ours), Some(theirs)) = (unquote(ours), unquote(theirs)) {
        // We show all of a link, and it a part.
        ours.starts_with(&theirs) && (ours.len() == theirs.len() || theirs.len() == 200)
    } else if theirs.starts_with("{sa_family=") {
        address(theirs).as_deref() == Some(ours)
    } else if ours.starts_with('{') && theirs.starts_with('{') {
        let theirs = split(&theirs[1..]).0;
        split(&ours[1..]).0.iter().filter_map(|member| member.split_once('=')).all(
            |(name, ours)| {
                let value =
                    theirs.iter().find_map(|member| member.strip_prefix(name)?.strip_prefix('='));
                // It gives `revents` with the result, and no size for a device.
                value.map_or(matches!(name, "revents" | "st_size"), |theirs| agree(ours, theirs))
            },
        )
    } else if ours.starts_with('[') && theirs.starts_with('[') {
        let (ours, theirs) = (split(&ours[1..]).0, split(&theirs[1..]).0);
        let bare = |theirs: &str| theirs.split('<').next().map(str::to_owned);
        let is_same = |(ours, theirs): (&String, &String)| {
            agree(ours, theirs) || Some(ours) == bare(theirs).as_ref()
        };
        ours.len() == theirs.len() && ours.iter().zip(&theirs).all(is_same)
    } else if let Some(number) = integer(ours) {
        let product = theirs.split('*').map(integer).product::<Option<i64>>();
        // A structure that we leave as its address; a number that it writes in another way; a polled descriptor.
        ours.starts_with("0x") && is_compound(theirs)
            || product == Some(number)
            || theirs.starts_with(&format!("{ours}<"))
    } else {
        false
    }
}

/// strace names these calls' arguments, and leaves out some that are not used.
fn is_free_form(name: &str) -> bool {
    matches!(name, "clone" | "rt_sigreturn" | "prctl")
}

/// Runs the command under both, and gives our lines.
fn compare(folder: &Path, command: &[&str]) -> String {
    let run = perfscope!()
        .words("trace -s 200 --engine bpf -o ours.txt -- strace -ff -y -qq -s 200 -o theirs");
    let run = run.words("-e signal=none").args(command).current_dir(folder);
    let output = run.env("HOME", folder).env("LC_ALL", "C").success();
    assert_eq!(output.stderr, "");
    let text = std::fs::read_to_string(folder.join("ours.txt")).expect("our lines");
    let mut ours = BTreeMap::<&str, Vec<Call>>::new();
    for (head, call) in text.lines().filter_map(|line| line.split_once(": ")) {
        if call.starts_with("SIG") {
            continue;
        }
        let tid = head.rsplit(' ').nth(2).expect("a thread");
        ours.entry(tid).or_default().push(parse(call));
    }
    let (mut compared, mut faults) = (0, Vec::new());
    for (tid, mut ours) in ours {
        let Ok(theirs) = std::fs::read_to_string(folder.join(format!("theirs.{tid}"))) else {
            continue;
        };
        std::fs::remove_file(folder.join(format!("theirs.{tid}"))).expect("strace's file");
        let theirs: Vec<_> = theirs.lines().map(parse).collect();
        if theirs.first().is_some_and(|call| call.0 == "execve") {
            // The command's first calls are strace's own, which it does not show.
            ours.drain(..ours.iter().position(|call| call.0 == "execve").expect("an exec"));
        }
        let names = |calls: &[Call]| calls.iter().map(|call| call.0.clone()).collect::<Vec<_>>();
        assert_eq!(names(&ours), names(&theirs));
        for (ours, theirs) in ours.iter().zip(&theirs) {
            let have_same_arguments = ours.1.len() == theirs.1.len()
                && ours.1.iter().zip(&theirs.1).all(|(ours, theirs)| agree(ours, theirs));
            if !(agree(&ours.2, &theirs.2) && (have_same_arguments || is_free_form(&ours.0))) {
                faults.push(format!("{ours:?}\n{theirs:?}"));
            }
            compared += 1;
        }
    }
    assert!(faults.is_empty(), "{} of {compared} differ:\n{}", faults.len(), faults.join("\n\n"));
    let left = std::fs::read_dir(folder).expect("the folder").flatten();
    assert_eq!(
        left.filter(|file| file.file_name().to_string_lossy().starts_with("theirs")).count(),
        0
    );
    assert!(compared > 50, "only {compared} calls");
    text
}

#[test]
fn host_git_curl_and_python_make_the_calls_that_strace_sees() {
    require!(root(), path("/sys/kernel/btf/vmlinux"), path("/usr/bin/python3"));
    require!(program("strace"), program("git"), program("curl"));
    let folder = scratch();
    Run::new("git").words("init -q").current_dir(&folder).success();
    assert!(compare(folder.path(), &["git", "status"]).contains("/.git/HEAD>"));
    compare(folder.path(), &["/usr/bin/python3", "-c", "import json"]);

    let server = TcpListener::bind("127.0.0.1:0").expect("a port");
    let place = server.local_addr().expect("an address");
    let serving = std::thread::spawn(move || {
        let (mut client, from) = server.accept().expect("curl");
        assert!(client.read(&mut [0; 4096]).expect("a request") > 0);
        client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi").expect("the answer");
        from
    });
    let text = compare(
        folder.path(),
        &["curl", "-q", "-s", "--noproxy", "*", &format!("http://{place}/")],
    );
    let from = serving.join().expect("the server");
    assert!(text.contains(&format!("<TCP:[{from}->{place}]>, \"GET / HTTP/1.1")), "{text}");
}
