//! `blktrace` on a loop device, and on the guests' disk, which takes 20 ms for each request.

use std::path::PathBuf;

use perfscope_testkit::{Run, Workload, require, scratch};

use crate::requests::{json, number};

fn disk() -> PathBuf {
    Workload::c("disk", include_str!("disk.c")).build()
}

#[test]
fn guest_every_request_of_a_20_ms_disk_measures_20_ms() {
    require!(guest(), path("/dev/vda"), program("cc"));
    let folder = scratch();
    let run = json("blktrace -d /dev/vda --than 19ms --record disk.data").current_dir(&folder);
    let output = run.arg("--").arg(disk()).arg("reads").success();
    let served = output.row_where("latency", "end", "block:block_rq_complete");
    assert_eq!([number(&served, "count"), number(&served, "than")], [20, 20]);
    assert!(number(&served, "min_ns") >= 20_000_000, "{served}");
    let whole = output.row("request");
    assert_eq!(whole["bytes"], 20 * 4096);
    assert!(number(&whole, "total_ns") <= number(&output.row("own"), "total_ns"), "{output}");
    let stages = output.table("latency").iter().map(|row| number(row, "total_ns")).sum::<u64>();
    assert_eq!(stages, number(&whole, "total_ns"));
    let slow = output.table("slow");
    assert!(slow.len() >= 20 && slow.iter().all(|row| row["comm"] == "disk"), "{output}");
    assert!(output.table("note").is_empty(), "{output}");

    Run::new(disk()).arg("add").success();
    let partition = json("blktrace -d vda1 --input disk.data").current_dir(&folder).run();
    Run::new(disk()).arg("delete").success();
    let inside = partition.success().row_where("request", "device", "vda1");
    assert_eq!(inside["count"], 5);
}

#[test]
fn guest_merges_splits_and_flushes_lose_no_request() {
    require!(guest(), path("/dev/vda"), program("cc"));
    let limit = "/sys/block/vda/queue/max_sectors_kb";
    let before = std::fs::read(limit).expect("the limit");
    std::fs::write(limit, "128").expect("a lower limit");
    let output = json("blktrace -a").arg("--").arg(disk()).arg("shapes").run();
    std::fs::write(limit, before).expect("the old limit");
    let output = output.success();
    let row = |operation| {
        let row = output.row_where("request", "operation", operation);
        [number(&row, "count"), number(&row, "bytes")]
    };
    assert_eq!(
        [row("write"), row("flush"), row("read")],
        [[1, 8 * 4096], [1, 0], [8, 1 << 20]],
        "{output}"
    );
    let queue = output.row_where("queue", "device", "vda");
    assert_eq!([number(&queue, "merges"), number(&queue, "splits")], [7, 7], "{output}");
    assert!(output.table("note").is_empty(), "{output}");
}

#[test]
fn requests_of_a_loop_device_have_their_stacks_and_heat_map() {
    require!(tracepoint("block:block_rq_issue"), path("/dev/loop-control"), program("losetup"));
    let folder = scratch();
    std::fs::write(folder.path().join("image"), vec![0; 1 << 20]).expect("an image");
    let attached = Run::new("losetup").words("--find --show image").current_dir(&folder).success();
    let device = attached.stdout.trim();
    let run =
        json(&format!("blktrace -d {device} -g --perins --heatmap heat")).current_dir(&folder);
    let reads = format!("-- dd if={device} of=/dev/null bs=4096 count=33 iflag=direct");
    let output = run.words(&reads).run();
    Run::new("losetup").args(["--detach", device]).success();
    let output = output.success();
    let whole = output.row_where("request", "comm", "dd");
    assert_eq!([number(&whole, "count"), number(&whole, "bytes")], [33, 33 * 4096]);
    let stack = output.row("stack");
    assert_eq!(stack["total_ns"], whole["total_ns"]);
    assert!(stack["stack"].to_string().contains("submit_bio"), "{stack}");
    let points =
        std::fs::read_to_string(folder.path().join("heat-block_rq_issue-block_rq_complete.lat"));
    assert_eq!(points.expect("the heat map's data").lines().count(), 33);
}

/// Everything happens in a mount namespace, on a loop device of its own.
#[test]
fn host_a_target_gets_the_writeback_commits_and_flushes_done_for_it_and_not_anothers() {
    require!(
        tracepoint("block:block_rq_issue"),
        path("/dev/loop-control"),
        program("mkfs.ext4"),
        program("unshare")
    );
    let script = r#"set -e; mount -t tmpfs none "$1"; cd "$1"; truncate -s 32M image; mkdir files
        mkfs.ext4 -q -b 4096 -E lazy_itable_init=0,lazy_journal_init=0 image; mount -o loop image files
        dd if=/dev/zero of=files/others bs=1M count=8 status=none
        "$0" blktrace --format json -d "$(findmnt -no SOURCE files)" -- sh -c '
            dd if=/dev/zero of=files/own bs=1M count=2 status=none; sync -f files
            dd if=/dev/zero of=files/log bs=4k count=10 oflag=dsync status=none'"#;
    let folder = scratch();
    let run = Run::new("unshare").args(["-m", "sh", "-c", script, env!("CARGO_BIN_EXE_perfscope")]);
    let output = run.arg(folder.path()).success();
    let of =
        |operation, column| number(&output.row_where("request", "operation", operation), column);
    // Each synchronous write has a commit, of at least three blocks.
    assert!((2 << 20..3 << 20).contains(&(of("write", "bytes") - 10 * 4 * 4096)), "{output}");
    assert!(of("flush", "count") >= 10, "{output}");
}

#[test]
fn an_nvme_disk_with_paths_is_not_refused_for_having_no_queue() {
    require!(tracepoint("block:block_bio_remap"), program("unshare"));
    let script = r#"set -e; disk=$1/nvme-subsys0/nvme0n1; mkdir -p "$disk"; echo 259:777 >"$disk/dev"
        mount -t tmpfs none /sys/class/block; ln -s "$disk" /sys/class/block/
        "$0" blktrace -v -d nvme0n1 -- true"#;
    let folder = scratch();
    let run = Run::new("unshare").args(["-m", "sh", "-c", script, env!("CARGO_BIN_EXE_perfscope")]);
    run.arg(folder.path())
        .success()
        .says(&format!("block_bio_remap where 'old_dev=={}'", 259 << 20 | 777));
}
