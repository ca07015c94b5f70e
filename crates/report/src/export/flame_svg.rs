//! Flame graphs.
//!
//! The boxes are drawn here, so that the picture shows where scripts do not run. `flame.js` draws
//! them again from the embedded tree, which also has the boxes too narrow to see before a zoom.

use super::flame_tree::{FlameTree, Node};
use super::markup::{SVG_STYLE, amount, escape, put, script_data};
use super::run_notices::RunNotices;
use crate::model::{FrameKind, Profile, Unit};
use crate::render::{escape::json as json_string, json, number, printable};

pub(super) const SCRIPT: &str = include_str!("flame.js");
pub(super) const STYLE: &str = "svg.flame .frames text{font:11px ui-monospace,Menlo,Consolas,\
    'DejaVu Sans Mono',monospace;fill:#14181f;pointer-events:none}svg.flame .frames g{cursor:pointer}\
    svg.flame .frames g:hover rect{stroke:#14181f}svg.flame .above{opacity:.55}\
    svg.flame .reset{fill:#1d5fd1;cursor:pointer}svg.flame input{box-sizing:border-box;width:100%;\
    font:12px system-ui,sans-serif;padding:3px 8px;border:1px solid #c5ccd6;border-radius:4px}";

// `flame.js` has the same measures.
const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 10.0;
const TOP: usize = 60;
const BOTTOM: usize = 30;
const ROW: usize = 17;
const CHARACTER: f64 = 6.7;
const NARROWEST: f64 = 0.5;

/// A file of its own.
pub(super) fn document(profile: &Profile, title: Option<&str>, notices: &RunNotices) -> String {
    let mut out = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n");
    let assets =
        format!("<style>{SVG_STYLE}{STYLE}</style><script><![CDATA[\n{SCRIPT}]]></script>");
    element(&mut out, profile, title.unwrap_or(profile.name()), notices, &assets);
    out
}

/// An `svg` element, with `assets` as its last children.
pub(super) fn element(
    out: &mut String,
    profile: &Profile,
    title: &str,
    notices: &RunNotices,
    assets: &str,
) {
    let tree = FlameTree::new(profile);
    let Some(&root) = tree.nodes.first() else { return };
    let scale = (WIDTH - 2.0 * MARGIN) / root.weight.max(1) as f64;
    let visible = |node: &Node| node.weight as f64 * scale >= NARROWEST;
    let rows = tree.nodes.iter().filter(|n| visible(n)).map(|n| n.depth + 1).max().unwrap_or(1);
    let bottom = BOTTOM + notices.height();
    let height = TOP + rows * ROW + bottom;
    let colors = colors(&tree, profile.is_differential());

    put!(
        out,
        r##"<svg xmlns="http://www.w3.org/2000/svg" class="picture flame" viewBox="0 0 {WIDTH} {height}" data-bottom="{bottom}">
<rect width="100%" height="100%" fill="#fff"/>
<text class="title" x="10" y="24">{}</text><text class="quiet" x="10" y="44">{}</text>
<text class="reset" x="960" y="24" text-anchor="end"></text>
<text class="matched quiet" x="1190" y="48" text-anchor="end"></text>
<g class="floor" transform="translate(0 {})"><text class="details" x="10" y="19"></text><g class="frames">
"##,
        escape(fit(&printable(title.as_bytes()), 90)),
        subtitle(profile, &tree, root),
        height - bottom,
    );
    for (node, color) in tree.nodes.iter().zip(&colors).filter(|(node, _)| visible(node)) {
        let name = printable(tree.names[node.name].0);
        let (x, width) = (MARGIN + node.start as f64 * scale, node.weight as f64 * scale);
        let y = -(((node.depth + 1) * ROW) as i64);
        put!(
            out,
            r##"<g><title>{} ({}, {:.2}%)</title><rect x="{x:.1}" y="{y}" width="{width:.1}" height="16" fill="#{color:06x}"/>"##,
            escape(&name),
            amount(node.weight, profile.unit()),
            100.0 * node.weight as f64 / root.weight as f64,
        );
        let room = ((width - 6.0) / CHARACTER) as usize;
        if room >= 3 {
            let label = escape(fit(&name, room));
            put!(out, r#"<text x="{:.1}" y="{}">{label}</text>"#, x + 3.0, y + 12);
        }
        out.push_str("</g>\n");
    }
    let data = data(profile, &tree, &colors);
    out.push_str("</g>");
    notices.draw(out, BOTTOM);
    put!(out, "</g><script type=\"application/json\">{data}</script>{assets}</svg>\n");
}

pub(super) fn fit(name: &str, room: usize) -> String {
    if name.chars().count() <= room {
        return name.to_owned();
    }
    name.chars().take(room - 1).chain(['…']).collect()
}

fn subtitle(profile: &Profile, tree: &FlameTree<'_>, root: Node) -> String {
    let mut text = amount(root.weight, profile.unit());
    if profile.is_differential() {
        let before = amount(root.baseline, profile.unit());
        put!(&mut text, ", against {before} before · red: its share grew, blue: it shrank");
        if tree.vanished > 0 {
            let share = 100.0 * tree.vanished as f64 / root.baseline as f64;
            put!(&mut text, " · {share:.2}% of before was in call paths that are gone");
        }
    } else {
        let legend = [
            (FrameKind::User, "user"),
            (FrameKind::Kernel, "kernel"),
            (FrameKind::Inlined, "inlined"),
            (FrameKind::Jit, "JIT"),
            (FrameKind::Python, "Python"),
            (FrameKind::Java, "Java"),
            (FrameKind::JavaScript, "JavaScript"),
            (FrameKind::Go, "Go"),
        ];
        for (kind, label) in legend {
            if tree.names.iter().any(|&(_, used)| used == kind) {
                let color = color_by_kind(b"", kind);
                put!(&mut text, r##"<tspan dx="14" fill="#{color:06x}">■</tspan> {label}"##);
            }
        }
    }
    if tree.pruned_weight > 0 {
        let weight = amount(tree.pruned_weight, profile.unit());
        put!(&mut text, " · boxes of {weight} or less are left out");
    }
    text
}

fn colors(tree: &FlameTree<'_>, differential: bool) -> Vec<u32> {
    if !differential {
        let by_name: Vec<_> = tree.names.iter().map(|&(n, kind)| color_by_kind(n, kind)).collect();
        return tree.nodes.iter().map(|node| by_name[node.name]).collect();
    }
    // Shares are compared, not weights, since two runs are rarely of one length.
    let root = tree.nodes[0];
    let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
    let change = |n: &Node| share(n.weight, root.weight) - share(n.baseline, root.baseline);
    // The floor keeps the noise between two like runs pale.
    let largest = tree.nodes.iter().map(|node| change(node).abs()).fold(0.05, f64::max);
    let color = |node| {
        let towards = if change(node) > 0.0 { 0xf0_5a50 } else { 0x5a_96f0 };
        blend(0xe9_ebef, towards, (change(node).abs() / largest).sqrt())
    };
    tree.nodes.iter().map(color).collect()
}

/// A function has the same colour in every picture.
fn color_by_kind(name: &[u8], kind: FrameKind) -> u32 {
    let (from, to) = match kind {
        FrameKind::User => (0xf5_8a52, 0xfa_cd5e),
        FrameKind::Kernel => (0x7f_b0ee, 0xb0_d2f7),
        FrameKind::Inlined => (0xf7_cdb4, 0xfb_e6bd),
        FrameKind::Jit => (0x7c_c98b, 0xb5_e08e),
        FrameKind::Python => (0xb9_9aee, 0xd9_c4f7),
        FrameKind::Java => (0x4f_c2a4, 0x94_e0c4),
        FrameKind::JavaScript => (0xc3_d645, 0xe2_ea86),
        FrameKind::Go => (0x52_cbe0, 0xa0_e6f0),
        FrameKind::Task => (0xcd_d3dc, 0xdf_e3e9),
    };
    let hash =
        name.iter().fold(0x811c_9dc5u32, |h, &b| (h ^ u32::from(b)).wrapping_mul(0x100_0193));
    blend(from, to, f64::from(hash % 251) / 250.0)
}

/// The colour at `place`, from 0 to 1, between two `0xRRGGBB` colours.
pub(super) fn blend(from: u32, to: u32, place: f64) -> u32 {
    [16, 8, 0].into_iter().fold(0, |color, shift| {
        let (from, to) = (f64::from(from >> shift & 255), f64::from(to >> shift & 255));
        color | ((from + (to - from) * place).round() as u32) << shift
    })
}

fn data(profile: &Profile, tree: &FlameTree<'_>, colors: &[u32]) -> String {
    let mut out = b"{".to_vec();
    let unit = match profile.unit() {
        Unit::Samples => "samples",
        Unit::Nanoseconds => "ns",
        Unit::Bytes => "bytes",
        Unit::Count => "",
    };
    json::member(&mut out, "unit", &unit.into());
    json::member(&mut out, "differential", &profile.is_differential().into());
    json::member(&mut out, "pruned", &(tree.pruned_weight > 0).into());
    json::key(&mut out, "names");
    json::array(&mut out, &tree.names, |out, (name, _)| {
        json_string(out, printable(name).as_bytes())
    });
    out.extend_from_slice(b",\"nodes\":");
    let numbers = tree.nodes.iter().zip(colors).flat_map(|(node, &color)| {
        [node.depth as u64, node.start, node.weight, node.baseline, node.name as u64, color.into()]
    });
    json::array(&mut out, numbers, number::integer);
    out.push(b'}');
    script_data(out)
}
