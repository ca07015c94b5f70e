//! Tasks, and the load test.

use perfscope_testkit::{Run, require, wait_until};

use crate::remote::rig::{Place, busy, number, samples, total};

#[test]
fn host_a_task_samples_its_target_on_its_hosts() {
    require!(perf_events(), program("cc"));
    let place = Place::new();
    let collector = place.collector("");
    let url = &collector.url;
    let name = format!("busy-{}", std::process::id());
    let work = Run::new(place.copy(&busy(1), &name)).arg("600000").spawn();
    let [web, db] = ["web", "db"].map(|host| {
        place.agent(url, "--on-demand --no-kernel-callchain -i 100ms --host-name").arg(host).spawn()
    });
    [&web, &db].into_iter().for_each(|agent| drop(agent.wait_for_stderr("registered")));
    let start = |options: &str| {
        let row = place.ask("task start", url, options).success().row("task");
        row["id"].as_str().unwrap().to_owned()
    };
    let state = |id: &str| place.ask("task list", url, "").success().row_where("task", "id", id);

    let deep = start(&format!("--host w* --process {name} -F 499 --duration 1h"));
    let shallow =
        start(&format!("--host web -p {} -c 2000000 --max-stack 1 --duration 1h", work.pid()));
    for id in [&deep, &shallow] {
        wait_until("the task has named samples", || {
            place.ask("report", url, "--task").arg(id).run().stdout.contains("\"hot\"")
        });
        wait_until("the task is listed as running", || state(id)["running"] == 1);
        place.run("task stop --collector").arg(url).arg(id).success();
    }
    let brief = start(&format!("--host db --process {name}-not --duration 1h"));
    wait_until("all have ended", || {
        state(&deep)["done"] == 1 && state(&shallow)["done"] == 1 && state(&brief)["failed"] == 1
    });
    assert!(
        place
            .ask("task list", url, "")
            .success()
            .stdout
            .contains("failed on db: no process is called")
    );
    assert_eq!(state(&deep)["state"], "ended");

    let [web, db] = [web, db].map(|agent| samples(&agent.interrupt().success()));
    let [deep, shallow] = [deep, shallow].map(|id| place.report(url, &format!("--task {id}")));
    assert_eq!((samples(&deep) + samples(&shallow), db), (web, 0));
    assert!(
        total(&deep, "main") > total(&deep, "hot") / 2
            && total(&shallow, "main") < total(&shallow, "hot") / 2
    );
    let hot = shallow.row_where("function", "symbol", "hot");
    assert_eq!(number(&hot, "self_period"), number(&hot, "self") * 2_000_000);
    place.ask("report", url, "").exits(1).says("the profiles of tasks are left out");
}

#[test]
fn host_a_task_ends_at_its_time() {
    require!(perf_events(), program("cc"));
    let place = Place::new();
    let collector = place.collector("");
    let work = Run::new(busy(1)).arg("600000").spawn();
    let agent = place.agent(&collector.url, "--on-demand -i 100ms").spawn();
    agent.wait_for_stderr("registered");
    // A busy machine may miss so short a task altogether.
    wait_until("a task is taken up", || {
        place
            .ask("task start", &collector.url, &format!("-p {} --duration 400ms", work.pid()))
            .success();
        std::thread::sleep(std::time::Duration::from_millis(300));
        agent.stderr().contains("starts")
    });
    agent.wait_for_stderr("has ended");
}

#[test]
fn host_every_simulated_profile_is_stored() {
    require!(perf_events(), program("cc"));
    let place = Place::new();
    let collector = place.collector("");
    let agent = place
        .agent(&collector.url, "--simulate 20 -i 100ms --duration 300ms -F 997 --")
        .arg(busy(1))
        .arg("100");
    let row = agent.success().row("simulation");
    assert_eq!((number(&row, "profiles"), number(&row, "failed")), (60, 0));
    let summary = place.report(&collector.url, "").row("summary");
    assert!(summary["events"] == row["samples"] && summary["hosts"] == 20, "{summary}");
}
