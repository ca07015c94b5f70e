use perfscope_report::model::{Cell, Histogram, SignedHistogram};
use perfscope_testkit::allocations_during;
use proptest::prelude::*;

fn values() -> impl Strategy<Value = Vec<u64>> {
    prop::collection::vec((any::<u64>(), 0..64u32).prop_map(|(bits, shift)| bits >> shift), 1..300)
}

fn of(values: &[u64]) -> Histogram {
    let mut histogram = Histogram::new();
    values.iter().for_each(|&value| histogram.record(value));
    histogram
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn merged_halves_agree_with_sorting(mut all in values(), cut: prop::sample::Index) {
        let (first, second) = all.split_at(cut.index(all.len()));
        let mut histogram = of(first);
        histogram.merge(&of(second));
        all.sort_unstable();
        prop_assert_eq!(histogram.count(), all.len() as u64);
        prop_assert_eq!(histogram.wide_total(), all.iter().map(|&v| u128::from(v)).sum::<u128>());
        prop_assert_eq!((histogram.min(), histogram.max()), (all.first().copied(), all.last().copied()));
        for percent in [1, 50, 95, 99] {
            let exact = all[(percent * all.len()).div_ceil(100) - 1];
            prop_assert!(histogram.percentile(percent as f64).unwrap().abs_diff(exact) <= exact / 100);
        }
        for bucket in histogram.buckets().chain(histogram.powers_of_two()) {
            let within = all.iter().filter(|value| (bucket.low..=bucket.high).contains(value));
            prop_assert_eq!(bucket.count, within.count() as u64);
        }
    }

    #[test]
    fn signed_percentiles_agree_with_sorting(mut all in prop::collection::vec(any::<i64>(), 1..300)) {
        let mut histogram = SignedHistogram::new();
        all.iter().for_each(|&value| histogram.record(value));
        all.sort_unstable();
        prop_assert_eq!(histogram.total(), all.iter().map(|&v| i128::from(v)).sum::<i128>());
        prop_assert_eq!(histogram.min(), Some(all[0].into()));
        prop_assert_eq!(histogram.max(), Some(all[all.len() - 1].into()));
        for percent in [1, 50, 99] {
            let exact = i128::from(all[(percent * all.len()).div_ceil(100) - 1]);
            prop_assert!((histogram.percentile(percent as f64).unwrap() - exact).abs() <= exact.abs() / 100);
        }
    }
}

#[test]
fn a_few_values_give_exact_percentiles() {
    let histogram = of(&(1..=20).map(|n| n * 1_000_003).collect::<Vec<_>>());
    assert_eq!(histogram.percentile(95.0), Some(19 * 1_000_003));
}

#[test]
fn no_values_give_nulls_and_not_zeros() {
    let cells = Histogram::new().latency_cells();
    assert_eq!(cells[..2], [Cell::UInt(0), Cell::Nanos(0)]);
    assert!(cells[2..].iter().all(|cell| *cell == Cell::Null));
}

#[test]
fn a_cleared_histogram_records_without_allocating() {
    let values: Vec<_> = (1..5000).map(|n| n * n).collect();
    let mut histogram = of(&values);
    histogram.clear();
    let ((), count) = allocations_during(|| values.iter().for_each(|&v| histogram.record(v)));
    assert_eq!((count, histogram), (0, of(&values)));
}
