//! Results in the two layouts that readers of `perf stat` know.

use perfscope_core::counters::Count;

use super::Split;
use super::derived::Derived;
use super::lines::{Line, Mean, Results};
use super::metric::Metric;
use crate::render::printable;

/// How [`Stat`](super::Stat) prints text.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Style {
    /// What was counted, for the heading.
    pub subject: String,
    /// Print bare fields with this between them.
    pub separator: Option<String>,
    /// Write 1,234,567.
    pub group_digits: bool,
    /// Give every line its time, even if the run ends within the first interval.
    pub by_interval: bool,
}

impl Style {
    pub(super) fn render(&self, results: &Results<'_>) -> String {
        let names = results.lines.iter().map(|line| name(line).len());
        let name_width = names.max().unwrap_or(0).clamp(24, 60);
        let mut lines: Vec<String> = (results.lines.iter())
            .map(|line| match &self.separator {
                Some(separator) => self.fields(results, line, separator),
                None => self.aligned(results, line, name_width),
            })
            .collect();
        let is_apart =
            self.separator.is_none() && results.time_ns.is_none() && !results.derived.is_empty();
        lines.extend(is_apart.then(String::new));
        lines.extend(results.derived.iter().map(|derived| self.derived(results, derived)));
        if self.separator.is_none() && results.time_ns.is_none() {
            let runs =
                if results.runs > 1 { format!(" ({} runs)", results.runs) } else { String::new() };
            let subject = printable(self.subject.as_bytes());
            lines.insert(0, format!("\n Performance counter stats for {subject}{runs}:\n"));
            lines.push(format!("\n{}\n", duration(results.elapsed, "time elapsed")));
            if let Some([user, system]) = results.user_and_system {
                lines.push(format!("{}\n{}\n", duration(user, "user"), duration(system, "sys")));
            }
        }
        lines.into_iter().map(|line| line + "\n").collect()
    }

    fn amount(&self, line: &Line<'_>, count: Count) -> String {
        let Count::Value(count) = count else { return count.to_string() };
        let mut text = match line.counter.scale {
            1.0 => count.to_string(),
            scale => format!("{:.2}", count as f64 * scale),
        };
        if self.group_digits && self.separator.is_none() {
            let whole = text.find('.').unwrap_or(text.len());
            (1..whole).rev().filter(|at| (whole - at) % 3 == 0).for_each(|at| text.insert(at, ','));
        }
        text
    }

    /// As bare fields it is a line with no event, as in perf, whose unit ends in the metric's name.
    fn derived(&self, results: &Results<'_>, derived: &Derived<'_>) -> String {
        let (line, unit, label) =
            (&results.lines[derived.line], derived.metric.unit, derived.label());
        let decimals = if unit == "%" { 2 } else { 3 };
        let value = derived
            .value
            .map_or_else(|lack| lack.to_string(), |value| format!("{value:.decimals$}"));
        let Some(separator) = &self.separator else {
            let (before, after) = if unit == "%" { (unit, "") } else { ("", unit) };
            let mut text =
                format!("{}{value:>18} {before:<4} {label:<24} {after}", place(results, line));
            if derived.value.is_ok() && derived.running_share < 0.99995 {
                text += &format!("  ({:.2}%)", 100.0 * derived.running_share);
            }
            return text.trim_end().to_owned();
        };
        let mut fields: Vec<String> = results.time_ns.map(seconds).into_iter().collect();
        fields.extend(instance(results, line).into_iter().chain(cpu_count(results, line)));
        let blanks = 5 + usize::from(line.counter.cgroup.is_some()) + usize::from(results.runs > 1);
        fields.extend(std::iter::repeat_n(String::new(), blanks));
        fields.extend([value, format!("{unit}  {label}")]);
        join(fields, separator)
    }

    fn aligned(&self, results: &Results<'_>, line: &Line<'_>, name_width: usize) -> String {
        let mut text = place(results, line);
        let (amount, unit) = (self.amount(line, line.count), &line.counter.unit);
        text += &format!("{amount:>18} {unit:<4} {:<name_width$}", name(line));
        if let Some((value, unit)) = line.metric.map(shortened) {
            text += &format!(" # {value:>8.3} {unit:<19}");
        }
        text.extend(line.spread.map(spread));
        if line.count.value().is_some() && line.running_share < 0.99995 {
            text += &format!("  ({:.2}%)", 100.0 * line.running_share);
        }
        if results.has_slices {
            let slice =
                |count: &Count| count.value().map_or("-".into(), |_| self.amount(line, *count));
            text += &format!("  {}", line.slices.iter().map(slice).collect::<Vec<_>>().join("|"));
        }
        text.trim_end().to_owned()
    }

    /// In the order that `perf stat -x` has them. Slices come last.
    fn fields(&self, results: &Results<'_>, line: &Line<'_>, separator: &str) -> String {
        let mut fields: Vec<String> = results.time_ns.map(seconds).into_iter().collect();
        fields.extend(instance(results, line));
        fields.extend(cpu_count(results, line));
        let event = printable(line.counter.name().as_bytes());
        fields.extend([self.amount(line, line.count), line.counter.unit.clone(), event]);
        if results.lines.iter().any(|line| line.counter.cgroup.is_some()) {
            fields.push(printable(line.counter.cgroup.as_deref().unwrap_or("").as_bytes()));
        }
        if results.runs > 1 {
            fields.push(
                line.spread.map(|spread| format!("{:.2}%", 100.0 * spread)).unwrap_or_default(),
            );
        }
        fields.extend([line.running_ns.to_string(), format!("{:.2}", 100.0 * line.running_share)]);
        let metric = line.metric.map(shortened).map(|(value, unit)| [format!("{value:.3}"), unit]);
        fields.extend(metric.unwrap_or_default());
        fields.extend(line.slices.iter().map(|&count| self.amount(line, count)));
        join(fields, separator)
    }
}

fn join(mut fields: Vec<String>, separator: &str) -> String {
    for field in &mut fields {
        // A task can name itself so that a spreadsheet would run it.
        if field.starts_with(['=', '+', '-', '@']) && field.parse::<f64>().is_err() {
            field.insert(0, '\'');
        }
        if field.contains(separator) && !separator.trim().is_empty() || field.contains('"') {
            *field = format!("\"{}\"", field.replace('"', "\"\""));
        }
    }
    fields.join(separator)
}

/// The start of an aligned line: when and where.
fn place(results: &Results<'_>, line: &Line<'_>) -> String {
    let mut text =
        results.time_ns.map(|time| format!("{:>16} ", seconds(time))).unwrap_or_default();
    if let Some(instance) = instance(results, line) {
        let width = match results.split {
            Split::Cpu if results.cpu_groups.is_empty() => 7,
            Split::Cpu => 12,
            _ => 24,
        };
        text += &format!("{instance:<width$} ");
    }
    text.extend(cpu_count(results, line).map(|count| format!("{count:>4} ")));
    text
}

fn name(line: &Line<'_>) -> String {
    let mut name = line.counter.name();
    name.extend(line.counter.request.filter.as_ref().map(|filter| format!("/{filter}/")));
    name.extend(line.counter.cgroup.as_ref().map(|cgroup| format!(" {cgroup}")));
    printable(name.as_bytes())
}

fn instance(results: &Results<'_>, line: &Line<'_>) -> Option<String> {
    if let Some(group) = line.group {
        let core = group.die_and_core.map(|(die, core)| format!("-D{die}-C{core}"));
        return Some(format!("S{}{}", group.socket, core.unwrap_or_default()));
    }
    match (results.split, line.instance) {
        (Split::Event, _) => None,
        (_, None) => Some("all".into()),
        (Split::Cpu, Some(cpu)) => Some(format!("CPU{cpu}")),
        (Split::Thread, Some(tid)) => Some(format!("{}-{tid}", printable(line.task.or_unknown()))),
    }
}

/// How many CPUs a line of a socket or core sums.
fn cpu_count(results: &Results<'_>, line: &Line<'_>) -> Option<String> {
    let count = line.group.map(|group| group.cpus.len().to_string());
    (!results.cpu_groups.is_empty()).then(|| count.unwrap_or_default())
}

fn shortened(Metric { value, unit }: Metric) -> (f64, String) {
    let prefixes = [(1e9, "G"), (1e6, "M"), (1e3, "K")];
    let fitting = prefixes.into_iter().find(|&(size, _)| unit == "/sec" && value >= size);
    let (size, prefix) = fitting.unwrap_or((1.0, ""));
    (value / size, format!("{prefix}{unit}"))
}

fn seconds(time_ns: u64) -> String {
    format!("{}.{:09}", time_ns / 1_000_000_000, time_ns % 1_000_000_000)
}

fn spread(fraction: f64) -> String {
    format!("  ( +- {:5.2}% )", 100.0 * fraction)
}

fn duration(mean: Mean, what: &str) -> String {
    format!(
        "{:>18} seconds {what}{}",
        seconds(mean.value),
        mean.spread.map(spread).unwrap_or_default()
    )
}
