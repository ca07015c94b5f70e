//! No output goes through what another user has put in a shared folder, and one's own links keep working.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, lchown, symlink};
use std::path::{Path, PathBuf};

use perfscope_testkit::{
    Run, Signal, TempDir, Workload, files_in, perfscope, require, scratch, wait_until,
};

const OTHER: Option<u32> = Some(54321);
const STACKS: &str = "app 7 [000] 1.000001: 1 cycles:\n\t1 main+0x1 (/bin/app)\n\n";

/// One line for each piece of code that makes a file, and the name that it makes. `@` is the folder.
const WRITERS: [(&str, &str); 24] = [
    ("oncpu --input trace.txt -o @/out", "out"),
    ("oncpu --input trace.txt --record @/out", "out"),
    ("oncpu --input trace.txt --record @/out --record-size 1M", "out"),
    ("oncpu --input trace.txt --heatmap @/out", "out.svg"),
    ("oncpu --input trace.txt --heatmap @/out", "out.lat"),
    ("rundelay --input trace.txt --than 1ns --snapshot @/out", "out"),
    ("sql -e sched:sched_switch --input trace.txt --output2 @/out", "out"),
    ("trace -e sched:sched_switch//push=\"@/out\"/ --input trace.txt", "out"),
    ("trace -e syscalls:sys_enter_getppid//push=\"unix:@/out\"/ -- true", "out"),
    ("report -i stacks.txt --export @/out.html", "out.html"),
    ("report -i stacks.txt --export @/out.parquet", "out.parquet"),
    ("report -i stacks.txt --flame-graph @/out", "out.folded"),
    ("record -o @/out true", "out"),
    ("stat -o @/out true", "out"),
    ("list sw -o @/out", "out"),
    ("doctor -o @/out", "out"),
    ("probe -x ./app -F -o @/out", "out"),
    ("buildid list app -o @/out", "out"),
    ("ftrace report -i trace.txt -o @/out", "out"),
    ("ftrace extract -o @/out", "out"),
    ("amd-pcm --parse-file report.csv -o @/out", "out"),
    ("amd-pcm --parse-file report.csv --export @/out.svg", "out.svg"),
    ("man-pages @/out", "out"),
    ("collector --listen 127.0.0.1:0 --store @/out", "out"),
];

/// A folder that all can write, with the inputs, and in it `private/kept`, which must stay as it is.
struct Scene(TempDir);

impl Scene {
    fn new() -> Self {
        let scene = Self(scratch());
        fs::create_dir(scene.path("private")).expect("a folder");
        for (name, text) in [
            ("private/kept", "precious"),
            ("stacks.txt", STACKS),
            ("trace.txt", crate::guides::situations::TRACE),
            ("report.csv", include_str!("../../../amd-pcm/tests/synthetic-two-packages.csv")),
        ] {
            fs::write(scene.path(name), text).expect("an input");
        }
        symlink(Workload::c("empty", "int main(void) {}").build(), scene.path("app"))
            .expect("a link");
        scene
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn run(&self, line: &str) -> Run {
        perfscope!().words(line).current_dir(&self.0).env("SUDO_UID", "")
    }

    fn plant_link(&self, name: &str, to: &str) {
        symlink(self.path(to), self.path(name)).expect("a link");
        lchown(self.path(name), OTHER, OTHER).expect("root");
    }

    #[track_caller]
    fn assert_untouched(&self) {
        assert_eq!(files_in(self.path("private")), [self.path("private/kept")]);
        assert_eq!(fs::read_to_string(self.path("private/kept")).expect("the file"), "precious");
    }
}

fn mode(path: &Path) -> u32 {
    path.metadata().expect("the file").permissions().mode() & 0o777
}

#[test]
fn no_command_writes_through_the_link_of_another_user() {
    require!(root(), tracepoints(), program("cc"));
    let scene = Scene::new();
    scene.plant_link("above", "private");
    for (line, name) in WRITERS {
        scene.plant_link(name, "private/kept");
        for folder in [".", "above"] {
            scene
                .run(&line.replace('@', folder))
                .exits(1)
                .says("a link of another user (uid 54321)");
            scene.assert_untouched();
        }
        fs::remove_file(scene.path(name)).unwrap();
    }
}

#[test]
fn what_else_another_user_has_prepared_is_refused_or_replaced() {
    require!(root(), program("cc"));
    let scene = Scene::new();
    let (print, record) = ("oncpu --input trace.txt -o", "oncpu --input trace.txt --record");
    Run::new("mkfifo").arg(scene.path("pipe")).success();
    fs::write(scene.path("file"), "theirs").unwrap();
    fs::create_dir(scene.path("folder")).unwrap();
    ["pipe", "file", "folder"]
        .iter()
        .for_each(|name| chown(scene.path(name), OTHER, OTHER).unwrap());
    scene.plant_link("folder/link", "private/kept");
    scene.plant_link("dangling", "private/new");
    symlink("dangling", scene.path("ours")).unwrap();
    fs::hard_link(scene.path("private/kept"), scene.path("twin")).unwrap();
    for (command, name, what) in [
        (print, "pipe", "named pipe of another user"),
        (record, "pipe", "named pipe of another user"),
        (print, "file", "file of another user"),
        (print, "folder/link", "link of another user"),
        (print, "ours", "link of another user"),
        (print, "twin", "hard link"),
        ("collector --listen 127.0.0.1:0 --store", "folder", "folder of another user"),
        (
            "agent --collector http://127.0.0.1:0 --upload app --spool",
            "folder",
            "folder of another user",
        ),
    ] {
        scene.run(command).arg(name).exits(1).says(what);
        scene.assert_untouched();
    }
    let store = scene.run("buildid add app").env("PERFSCOPE_STORE", "folder/store");
    store.exits(1).says("folder of another user");

    scene.plant_link("file.old", "private/kept");
    scene.run(record).arg("file").success();
    assert_eq!(fs::read_to_string(scene.path("file.old")).unwrap(), "theirs");
    assert_eq!(mode(&scene.path("file")), 0o600);
    scene.assert_untouched();
}

#[test]
fn ones_own_links_and_the_devices_keep_working() {
    require!(root(), program("cc"));
    let scene = Scene::new();
    let print = |to: &str| scene.run("oncpu --input trace.txt -o").arg(to);
    let expected = print("-").success().stdout;
    for device in ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"] {
        assert_eq!(print(device).success().stdout, expected, "{device}");
    }
    assert_eq!(print("/dev/null").success().stdout, "");

    // The folder of a user that is not in a shared one, as a home is.
    fs::create_dir(scene.path("private/home")).unwrap();
    chown(scene.path("private/home"), OTHER, OTHER).unwrap();
    scene.plant_link("private/home/link", "private/kept");
    scene.plant_link("of-sudo", "private/kept");
    symlink("private", scene.path("here")).unwrap();
    symlink("here/../here/kept", scene.path("ours")).unwrap();
    for run in
        [print("ours"), print("private/home/link"), print("of-sudo").env("SUDO_UID", "54321")]
    {
        fs::write(scene.path("private/kept"), "long ".repeat(1000)).unwrap();
        run.success();
        assert_eq!(fs::read_to_string(scene.path("private/kept")).unwrap(), expected);
    }
    symlink("loop", scene.path("loop")).unwrap();
    print("loop").exits(1).says("Too many levels");
}

#[test]
fn an_output_is_not_reopened_through_a_link_that_came_meanwhile() {
    require!(root(), perf_events(), program("cc"));
    let scene = Scene::new();
    let mut running = scene.run("profile -i 50 -o out -- cat").pipe_stdin().spawn();
    wait_until("a report", || scene.path("out").metadata().is_ok_and(|about| about.len() > 0));
    fs::remove_file(scene.path("out")).unwrap();
    scene.plant_link("out", "private/kept");
    running.signal(Signal::USR1);
    running.wait_for_stderr("a link of another user");
    drop(running.take_stdin());
    running.wait().exits(1).says("cannot reopen out");
    scene.assert_untouched();
}

#[test]
fn a_store_in_an_open_folder_is_closed_to_others() {
    let folder = scratch();
    fs::create_dir_all(folder.path().join("store/v1")).unwrap();
    fs::set_permissions(folder.path().join("store/v1"), Permissions::from_mode(0o755)).unwrap();
    let collector = perfscope!().words("collector --listen 127.0.0.1:0 --store store");
    collector.current_dir(&folder).spawn().wait_for_stderr("collecting into");
    assert_eq!(mode(&folder.path().join("store/v1")), 0o750);
}
