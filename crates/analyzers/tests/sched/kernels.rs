//! Task states on the format files of other kernels.

use perfscope_analyzers::sched::TaskState;
use perfscope_testkit::{corpus, files_in, unpack};
use perfscope_tracefs::{EventFormat, Layout};

use crate::scene::{R, Scene};

/// Values of `prev_state` and what they mean, from each kernel's `sched.h`. A dead task has no state.
const KERNELS: [(&str, &[(i64, &str)]); 6] = [
    ("3.4.0", &[(512, "RD"), (64, ""), (128, "RD")]),
    ("3.10.40", &[(1024, "RD"), (64, ""), (130, "D"), (132, "T"), (136, "t"), (512, "P")]),
    ("3.10.49", &[(1024, "RD"), (64, ""), (130, "D"), (256, "RD"), (512, "P")]),
    ("4.4.88", &[(2048, "RD"), (64, ""), (130, "D"), (1026, "I"), (512, "P")]),
    ("schedviz", &[(4096, "RD"), (64, ""), (130, "D"), (1026, "I"), (132, "T")]),
    ("5.10.43", &[(256, "RD"), (64, "P"), (128, "I")]),
];
const EVERYWHERE: [(i64, &str); 7] =
    [(0, "RD"), (1, "S"), (2, "D"), (4, "T"), (8, "t"), (16, ""), (32, "")];

#[test]
fn states_are_read_from_each_kernels_own_format() {
    let archives = files_in(corpus!("formats"));
    for (kernel, values) in KERNELS {
        let archive = archives.iter().find(|path| path.to_string_lossy().contains(kernel)).unwrap();
        let files = files_in(unpack(archive));
        let file = files.iter().find(|path| path.ends_with("sched_switch/format")).unwrap();
        let format =
            EventFormat::parse("sched", &std::fs::read(file).unwrap(), Layout::NATIVE).unwrap();
        for &(value, state) in values.iter().chain(&EVERYWHERE) {
            let mut scene = Scene::on_kernel(format.clone(), &["sched:sched_wakeup"]);
            scene.switch(100, 0, 1, value, 0).switch(350, 1, 0, R, 2);
            let expected = if state.is_empty() { String::new() } else { format!("{state} 250") };
            assert_eq!(
                scene.run(TaskState::new()).of("state", "state spent_ns"),
                expected,
                "{value} on {kernel}"
            );
        }
    }
}
