//! `misc` and `kcore`.

use perfscope_testkit::{Value, Workload, perfscope, require, scratch};

use crate::system::json;

#[test]
fn guest_a_program_a_cgroup_and_a_patch_are_each_told() {
    require!(kernel("6.12"));
    let source = r#"
        #include <fcntl.h>
        #include <linux/bpf.h>
        #include <sys/stat.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int main(void) {
            struct bpf_insn code[] = {{.code = BPF_ALU64 | BPF_MOV | BPF_K}, {.code = BPF_JMP | BPF_EXIT}};
            union bpf_attr load = {.prog_type = BPF_PROG_TYPE_SOCKET_FILTER, .insn_cnt = 2, .insns = (long)code,
                                   .license = (long)"MIT", .prog_name = "planted"};
            int stats = open("/proc/sys/kernel/sched_schedstats", O_WRONLY);
            return close(syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load))
                || mkdir("/sys/fs/cgroup/planted", 0755) || rmdir("/sys/fs/cgroup/planted")
                || pwrite(stats, "1", 1, 0) + pwrite(stats, "0", 1, 0) != 2;
        }"#;
    let folder = scratch();
    let run = |line: &str| json(line).current_dir(&folder);
    // Until some controller is enabled, the perf_event controller does not reach new cgroups.
    std::fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+pids").unwrap();
    let changer = Workload::c("changer", source).build();
    let output = run("misc -a --record changes.data").arg("--").arg(changer).success();
    let changes = output.table("change");
    assert_eq!(run("misc --input changes.data").success().table("change"), changes);
    let count = |kind: &str, action: &str, name: &str| {
        let is_named = |row: &&Value| row["name"].as_str().unwrap_or("").contains(name);
        let of_kind = changes.iter().filter(|row| row["kind"] == kind && row["action"] == action);
        of_kind.filter(is_named).count()
    };
    assert_eq!([count("bpf", "load", ""), count("bpf", "unload", "")], [1, 1], "{output}");
    assert_eq!([count("symbol", "add", "_planted"), count("symbol", "remove", "_planted")], [1, 1]);
    assert_eq!(count("cgroup", "add", "/planted"), 1);
    assert!(count("text_poke", "patch", "schedule") >= 2, "{output}");
}

#[test]
fn guest_the_kernels_banner_is_read_by_its_symbol() {
    require!(kernel("6.1"));
    let text = json("kcore --string linux_banner").success().row("memory")["text"].clone();
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    assert!(
        text.as_str().unwrap().starts_with(&format!("Linux version {} ", release.trim())),
        "{text}"
    );
}

/// Two segments that adjoin in memory and lie the other way round in the file.
#[cfg(target_endian = "little")]
#[test]
fn a_dump_is_read_across_its_segments_in_each_size() {
    let words =
        |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let header = words(&[0x0001_0102_464c_457f, 0, 4, 0, 64, 0, 56 << 48, 2]);
    let segments = words(&[1, 184, 0xffff_1000, 0, 8, 8, 0, 1, 176, 0xffff_1008, 0, 8, 8, 0]);
    let folder = scratch();
    let dump = [&header[..], &segments, b"ij\0\x01\x02\x03\x04\x05abcdefgh"].concat();
    std::fs::write(folder.path().join("dump"), &dump).unwrap();
    std::fs::write(folder.path().join("cut"), &dump[..100]).unwrap();
    let run = |line: &str| perfscope!("kcore", "--input").words(line).current_dir(&folder);
    for (line, shows) in [
        ("dump 0xffff1000", "00000000ffff1000: 6867666564636261\n"),
        ("dump -2 ffff1000+6 2", "00000000ffff1006: 6867 6a69\n"),
        ("dump -1 0xffff100b 3", "00000000ffff100b: 01 02 03\n"),
        ("dump --string 0xffff1004", "00000000ffff1004: efghij\n"),
    ] {
        assert_eq!(run(line).success().stdout, shows);
    }
    assert_eq!(
        run("dump -4 0xffff100c --format json").success().row("memory")["value"],
        0x0504_0302
    );
    run("dump 0xffff100c").exits(1).says("no memory at 0xffff1010");
    run("dump jiffies").exits(2).says("no symbols");
    run("cut 0xffff1000").exits(1).says("not a whole ELF core file");
}

#[cfg(target_endian = "little")]
#[test]
fn a_text_with_no_end_is_cut_with_a_notice_unless_it_has_a_count() {
    let header = [0x0001_0102_464c_457fu64, 0, 4, 0, 64, 0, 56 << 48, 1];
    let words = header.into_iter().chain([1, 120, 0x1000, 0, 6000, 6000, 0]);
    let folder = scratch();
    let dump: Vec<u8> = words.flat_map(u64::to_le_bytes).chain([b'a'; 6000]).collect();
    std::fs::write(folder.path().join("dump"), dump).unwrap();
    for (count, len, is_told) in [("", 4096, true), ("5000", 5000, false)] {
        let run = json("kcore --input dump --string 0x1000").words(count).current_dir(&folder);
        let output = run.within(64, 60).success();
        assert_eq!(output.row("memory")["text"], "a".repeat(len));
        assert_eq!(output.stderr.contains("no NUL within 4096 bytes"), is_told);
    }
}
