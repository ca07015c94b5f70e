//! Real reports from the corpus, and synthetic ones for the shapes that it lacks.
#![cfg(test)]

use std::fs;
use std::time::Duration;

use perfscope_amd_pcm::{BandwidthChart, Event, Latest, Parser, Sample};
use perfscope_testkit::{corpus, files_in};

const SYNTHETIC: &str = include_str!("synthetic-two-packages.csv");

fn parse_chunks<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Sample>, Parser) {
    let (mut parser, mut all) = (Parser::new(), Vec::new());
    let mut keep = |event: Event<'_>| {
        if let Event::Samples(samples) = event {
            all.extend_from_slice(samples);
        }
    };
    chunks.into_iter().for_each(|chunk| parser.push(chunk, &mut keep));
    assert_eq!(parser.finish(&mut keep).is_err(), all.is_empty());
    (all, parser)
}

fn parse(input: impl AsRef<[u8]>) -> (Vec<Sample>, Parser) {
    parse_chunks([input.as_ref()])
}

fn describe(sample: &Sample) -> String {
    let (metric, value) =
        (&sample.metric, sample.value.map_or("none".to_owned(), |value| value.to_string()));
    format!(
        "{}|{}|{}|{}|{}|{value}",
        sample.index, metric.section, metric.scope, metric.name, metric.unit
    )
}

/// Each sample as `index scope value`, and the number of bad lines.
fn brief(input: &str) -> (String, u64) {
    let (samples, parser) = parse(input);
    let brief = |sample: &Sample| {
        format!("{} {} {}", sample.index, sample.metric.scope, sample.value.unwrap())
    };
    (samples.iter().map(brief).collect::<Vec<_>>().join(", "), parser.bad_lines())
}

fn exposition(input: &str, all_metrics: bool) -> Vec<String> {
    let latest = Latest::new(Duration::MAX).all_metrics(all_metrics);
    latest.update(&parse(input).0);
    let series = latest.to_prometheus();
    series
        .lines()
        .filter(|line| line.contains("{scope"))
        .map(|line| line.replace("amd_uprof_", "").replace('"', ""))
        .collect()
}

#[test]
fn every_real_report_gives_its_values_under_any_chunking() {
    let last_values = [
        ("four-scopes", 40, "0|CORE METRICS|core2|Retiring.Fastpath||9.22"),
        ("3col", 12, "3|DF METRICS|system|Total Mem WrBw|GB/s|0.02"),
        ("noscope", 64, "3||system|Retired Branches Mispredicted|pti|55.27"),
        ("v4.1", 64, "0|L3 METRICS|ccx15|Ave L3 Miss Latency||531.17"),
        ("v5.1-genoa", 7, "0|L3 METRICS|system|Ave L3 Miss Latency|ns|115.87"),
        ("turin", 12, "0|CORE METRICS|system|Retired Branches Mispredicted|pti|0.76"),
        ("ryzen", 9, "0|L3 METRICS|system|Ave L3 Miss Latency|ns|89.18"),
        (
            "rome-cumulative",
            17 * 48 + 5 * 16 + 19 * 2,
            "0|DF METRICS|package1|Mem Ch-H WrBw|GB/s|3.75",
        ),
        ("rawdump", 1186, "0||package1|$DFCS7Umc7ReqWr||1386230456"),
        ("v5.3-genoa", 70, "9|DF METRICS|system|Total Mem WrBw|GB/s|1.87"),
    ];
    let files = files_in(corpus!("amd-pcm"));
    for (name, count, last) in last_values {
        let text = fs::read_to_string(
            files.iter().find(|file| file.to_string_lossy().contains(name)).unwrap(),
        )
        .unwrap();
        let (samples, parser) = parse(&text);
        assert_eq!(
            (samples.len(), parser.bad_lines(), &*describe(&samples[count - 1])),
            (count, 0, last),
            "{name}"
        );
        // In file order, the values are the last numeric cells of the file.
        let cells: Vec<f64> =
            text.split([',', '\n']).filter_map(|cell| cell.parse().ok()).collect();
        assert!(
            samples
                .iter()
                .map(|sample| sample.value.unwrap())
                .eq(cells[cells.len() - count..].iter().copied()),
            "{name}"
        );
        for size in [1, 2, 3, 7, 64, 1000] {
            assert_eq!(
                parse_chunks(text.as_bytes().chunks(size)).0,
                samples,
                "{name} in chunks of {size}"
            );
        }
    }
}

#[test]
fn sections_and_scopes_of_unequal_width_stand_side_by_side() {
    let (samples, parser) = parse(SYNTHETIC);
    let second = [
        "1|CORE METRICS|system|IPC (Sys + User)||0.75",
        "1|CORE METRICS|system|Eff Freq|MHz|3200.5",
        "1|DF METRICS|package0|Total Mem Bw|GB/s|36",
        "1|DF METRICS|package0|Total Mem RdBw|GB/s|none",
        "1|DF METRICS|package0|Mem Ch-A RdBw|GB/s|3",
        "1|DF METRICS|package1|Total Mem Bw|GB/s|15",
    ];
    assert_eq!(samples[6..].iter().map(describe).collect::<Vec<_>>(), second);
    assert_eq!((samples[6].elapsed, parser.bad_lines()), (Some(Duration::from_millis(8020)), 0));
    let preamble = parser.preamble();
    assert_eq!(preamble.sample_interval(), Some(Duration::from_secs(4)));
    assert_eq!(preamble.profile_time(), Some("2025/01/02 03:04:05:678"));
    assert_eq!(preamble.get("Command"), Some("AMDuProfPcm -m ipc,memory -s -A system,package"));
}

#[test]
fn a_scope_row_may_lack_a_cell_for_the_timestamp() {
    let table = "Timestamp,A (GB/s),B (GB/s),A (GB/s),B (GB/s),\n00:00:01:000,1,2,3,4,\n";
    for scopes in [
        "Package-0,,Package-1,,",
        "Package-0,,Package-1,,,",
        ",Package-0,,Package-1,,",
        "Package-0,,,Package-1,,",
    ] {
        let expected = "0 package0 1, 0 package0 2, 0 package1 3, 0 package1 4";
        assert_eq!(brief(&format!("{scopes}\n{table}")), (expected.into(), 0), "{scopes}");
    }
}

#[test]
fn stacked_scopes_and_repeated_tables_count_their_own_readings() {
    let expected = ("0 package0 1, 0 package1 2, 1 package0 3, 1 package1 4".to_owned(), 0);
    assert_eq!(
        brief("Package 0\nA (%),\n1,\nPackage 1\nA (%),\n2,\nPackage 0\n3,\nPackage 1\n4,\n"),
        expected
    );
    let top = |a, b| {
        format!(
            "\x1b[2J\x1b[HDF METRICS\nMetric | Package-0 | Package-1 |\n------\nA (%)  | {a} | {b} |\n"
        )
    };
    assert_eq!(brief(&(top(1, 2) + &top(3, 4))), expected);
}

#[test]
fn a_trip_through_windows_or_a_spreadsheet_changes_nothing() {
    let resave = |separator: &str, cell: &dyn Fn(&str) -> String| {
        let row = |line: &str| {
            line.split(',').map(cell).collect::<Vec<_>>().join(separator) + separator + "\r\n"
        };
        SYNTHETIC.lines().filter(|line| !line.contains('"')).map(row).collect::<String>()
    };
    let comma = |cell: &str| {
        if cell.parse::<f64>().is_ok() { cell.replace('.', ",") } else { cell.to_owned() }
    };
    let utf16 = |mark: &str, order: fn(u16) -> [u8; 2]| {
        (mark.to_owned() + SYNTHETIC).encode_utf16().flat_map(order).collect()
    };
    let forms: [Vec<u8>; 10] = [
        SYNTHETIC.replace("Mem ", "Mem\u{a0}").into(),
        format!("\u{feff}{}", SYNTHETIC.replace('\n', "\r\n")).into(),
        SYNTHETIC.replace('\n', "\r").into(),
        SYNTHETIC.replace('\n', "\n,,,\n\n").into(),
        SYNTHETIC.trim_end().into(),
        utf16("\u{feff}", u16::to_le_bytes),
        utf16("\u{feff}", u16::to_be_bytes),
        resave(";", &comma).into(),
        resave("\t", &comma).into(),
        resave(",", &|cell| format!("\"{}\"", comma(cell))).into(),
    ];
    for (position, form) in forms.iter().enumerate() {
        let (samples, parser) = parse_chunks(form.chunks(3));
        assert_eq!((samples, parser.bad_lines()), (parse(SYNTHETIC).0, 0), "form {position}");
        assert_eq!(
            parser.preamble().sample_interval(),
            Some(Duration::from_secs(4)),
            "form {position}"
        );
    }
}

#[test]
fn bad_lines_are_counted_and_leave_the_table_standing() {
    let long = "9".repeat(9 << 20);
    let bad =
        ["1,oops,", "1", "1,2,3,", "hello, world", "progress 50%", "key:,value", "\0\x07", &long];
    let input = format!("Core-1,,\nA (%),B,\n1,2,\n{}\n3,4,\n5,6", bad.join("\n"));
    assert_eq!(
        brief(&input),
        ("0 core1 1, 0 core1 2, 1 core1 3, 1 core1 4".into(), bad.len() as u64 + 1)
    );
}

#[test]
fn other_files_hold_no_table() {
    for input in [
        "",
        "name,age\n1,2\n",
        "1.5,2.5,\n",
        "Error: Failed to process args.\n",
        "DF METRICS,\nA (GB/s),\n",
    ] {
        assert!(parse(input).0.is_empty(), "{input}");
    }
}

#[test]
fn channels_are_not_totals_and_memory_is_the_default_subject() {
    let expected = [
        "mem_bandwidth_gbps{scope=package0,kind=total} 36",
        "mem_bandwidth_gbps{scope=package1,kind=total} 15",
        "mem_ch_a_rdbw_gbps{scope=package0} 3",
        "total_mem_bw_gbps{scope=package0} 36",
        "total_mem_bw_gbps{scope=package1} 15",
    ];
    assert_eq!(exposition(SYNTHETIC, false), expected);
}

#[test]
fn only_names_that_collide_get_longer() {
    let headings =
        "IPC (Sys + User),IPC (Sys),L3 Miss,L3 Miss %,L3 Miss (pti),Retired Branches (pti),Up,";
    let expected = [
        "ipc_sys_user{scope=ccx2} 1",
        "ipc_sys{scope=ccx2} 2",
        "l3_miss{scope=ccx2} 3",
        "l3_miss_pct{scope=ccx2} 4",
        "l3_miss_pti{scope=ccx2} 5",
        "retired_branches{scope=ccx2} 6",
        "up_7{scope=ccx2} 7",
    ];
    assert_eq!(
        exposition(&format!("CCX (Aggregated)-2\n{headings}\n1,2,3,4,5,6,7,\n"), true),
        expected
    );
}

#[test]
fn two_spellings_of_a_scope_are_one_series() {
    assert_eq!(
        exposition("Metric,CCX:0,CCX (Aggregated)-0\nL3 Miss,7,7\n", true),
        ["l3_miss{scope=ccx0} 7"]
    );
}

#[test]
fn the_chart_has_a_point_for_each_bandwidth() {
    let mut chart = BandwidthChart::new();
    assert_eq!(chart.to_svg(None), None);
    chart.add(&parse(SYNTHETIC).0);
    let svg = chart.to_svg(None).unwrap();
    assert_eq!(svg.matches("<circle").count(), 5);
    // 4 of 10 seconds across, and 30 of 40 GB/s up.
    assert!(svg.contains(r#"cx="390.0" cy="87.5" r="3"><title>total: 30.00 GB/s"#), "{svg}");
}

proptest::proptest! {
    #[test]
    fn damaged_input_reads_the_same_wherever_it_is_cut(at in 0..SYNTHETIC.len(), noise: Vec<u8>, size in 1..40usize) {
        let input = [&SYNTHETIC.as_bytes()[..at], &noise, &SYNTHETIC.as_bytes()[at..]].concat();
        let ((whole, first), (cut, second)) = (parse(&input), parse_chunks(input.chunks(size)));
        assert_eq!((whole, first.bad_lines()), (cut, second.bad_lines()));
    }
}

#[test]
fn a_row_of_totals_is_no_metric_and_no_sample() {
    let cumulative = "DF METRICS\nMetric,Package-0,Package-1\nTotal Mem Bw (GB/s),1.5,2.5\n";
    let series = "Timestamp,Total Mem Bw (GB/s),\n00:00:01:000,1.5,\n";
    for label in ["Total", "TOTAL:", "\"Grand Total\""] {
        let with_total = format!("{cumulative}{label},1.5,2.5\n");
        assert_eq!(brief(&with_total), ("0 package0 1.5, 0 package1 2.5".into(), 0));
        assert_eq!(brief(&format!("{series}{label},1.5,\n")), ("0 system 1.5".into(), 0));
    }
}
