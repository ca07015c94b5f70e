//! The pictures and the page, used in headless Chromium by `browser.js`.

use std::fs;

use perfscope_report::model::Report;
use perfscope_report::render::printable;
use perfscope_testkit::{Run, Value, json, require, scratch};

use crate::synthetic::{self, HOSTILE, export};

#[test]
fn pictures_and_the_page_work_in_chromium_and_run_no_hostile_name() {
    require!(program("chromium"));
    let (scratch, report) = (scratch(), synthetic::report());
    let folder = scratch.path();
    export(folder, "flame.svg", 0, &report);
    export(folder, "heat.svg", 0, &Report::new().with(synthetic::heat_map()));
    export(folder, "page.html", 30, &report);
    let frames = ["flame.svg", "heat.svg", "page.html"]
        .map(|name| format!("<iframe width=1300 height=900 src={name}></iframe>"));
    let driver =
        format!("<body>{}<script>{}</script>", frames.concat(), include_str!("browser.js"));
    fs::write(folder.join("driver.html"), driver).unwrap();

    let output = Run::new("chromium")
        .words("--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom")
        .args(["--allow-file-access-from-files", "--host-resolver-rules=MAP * ~NOTFOUND"])
        .args(["--enable-logging=stderr", "--user-data-dir=profile", "driver.html"])
        .env("HOME", folder)
        .current_dir(folder)
        .success();
    // A script error or a blocked request would be logged.
    assert!(!output.stderr.contains("CONSOLE"), "{output}");
    let seen = output.row("seen");

    for flame in [&seen["flame"], &seen["page"]["flame"]] {
        assert_eq!(flame["hover"], "parse (75 samples, 75.00%; self 0.00%)");
        assert_eq!(flame["widths"], json!([75, 100, 75]), "before a zoom, in it and after Esc");
        // `parse` lies within `main`, so it must not be counted again.
        assert_eq!(flame["matched"], json!(["Matched: 95.00%", "Matched: 5.00%"]));
    }
    for heat in [&seen["heat"], &seen["page"]["heat"]] {
        assert!(
            heat["top"].as_str().unwrap().starts_with("1 between 18.9 ms and 21.0 ms, at 49"),
            "{heat}"
        );
        assert_eq!(heat["points"], 1001);
    }
    let page = &seen["page"];
    assert_eq!(page["finding"], format!("cpu {}", printable(HOSTILE)));
    assert_eq!(page["sorted"], json!([["50", "1"], ["1", "50"]]));
    assert_eq!(page["events"], json!([25, 30, 1]), "folded, unfolded and filtered");
    assert_eq!(page["warning"], "lost2");
    assert!(page["timeline"].as_str().unwrap().ends_with(": running for 30.0 ms"), "{page}");
    assert_eq!(seen["harm"], Value::from([false; 3]));
}
