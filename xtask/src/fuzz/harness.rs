//! Stands in for libFuzzer: `replay TARGET SEED...` gives a target its seeds, then random changes of them.
//! The changes are the same in every run. xtask compiles this file as the crate `libfuzzer_sys`.

use std::time::{Duration, Instant};

const MOST_INPUTS: usize = 20_000;
const TIME: Duration = Duration::from_secs(1);
const EDGES: [u64; 6] = [0, 1, 0x7fff_ffff, 0xffff_ffff, 1 << 63, u64::MAX];

#[macro_export]
macro_rules! fuzz_target {
    (|$name:ident: &str| $body:expr) => {
        $crate::fuzz_target!(|bytes: &[u8]| {
            let $name: &str = &String::from_utf8_lossy(bytes);
            $body
        });
    };
    (|$name:ident: &[u8]| $body:expr) => {
        pub fn take_input($name: &[u8]) {
            $body
        }
    };
}

struct Random(u64);

impl Random {
    fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % end.max(1)
    }

    fn change(&mut self, input: &mut Vec<u8>, other: &[u8]) {
        let at = self.below(input.len() + 1);
        let end = input.len().min(at + 1 + self.below(8));
        let from = self.below(other.len());
        match self.below(6) {
            0 => input.truncate(at),
            1 => drop(input.drain(at..end)),
            2 => drop(input.splice(at..at, other[from..].iter().copied().take(self.below(64)))),
            3 => input.insert(at, self.below(256) as u8),
            4 => input[at..end].copy_from_slice(&EDGES[self.below(6)].to_le_bytes()[..end - at]),
            _ => input[at..end].iter_mut().take(1).for_each(|byte| *byte ^= 1 << self.below(8)),
        }
    }
}

pub fn run(targets: &[(&str, fn(&[u8]))]) {
    let mut words = std::env::args().skip(1);
    let name = words.next().unwrap();
    let (_, target) = targets.iter().find(|(known, _)| *known == name).unwrap();
    let mut seeds: Vec<_> = words.map(|path| std::fs::read(path).unwrap()).collect();
    seeds.push(Vec::new());
    let (mut random, start, mut count) = (Random(1), Instant::now(), 0);
    while count < seeds.len() || count < MOST_INPUTS && start.elapsed() < TIME {
        let mut input = seeds[count % seeds.len()].clone();
        for _ in 0..if count < seeds.len() { 0 } else { 1 + random.below(4) } {
            let other = &seeds[random.below(seeds.len())];
            random.change(&mut input, other);
        }
        // It is written first, because an abort or a hang leaves no chance to.
        std::fs::write(format!("{name}.input"), &input).unwrap();
        target(&input);
        count += 1;
    }
    print!("{count}");
}
