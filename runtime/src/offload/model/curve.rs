//! Time against size, from the measurements so far.
//!
//! Sizes that are close share a point, which is a moving average. Between points the curve is straight, so it follows a
//! kernel that is bound by latency when small and by throughput when large.

use serde::{Deserialize, Serialize};

/// Points for each doubling of the size.
const RESOLUTION: f64 = 4.0;
/// The weight of a new measurement.
const AGILITY: f64 = 0.25;
/// Sizes this many times apart give a slope that noise doesn't swamp.
const BASELINE: f64 = 4.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Sample {
    size: f64,
    seconds: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Curve {
    pub(super) samples: u64,
    /// By rising size.
    points: Vec<Sample>,
}

fn bucket(size: f64) -> u32 {
    (RESOLUTION * size.log2()) as u32
}

impl Curve {
    /// Whether it could have come from measurements.
    pub(super) fn is_sound(&self) -> bool {
        let is_possible = |point: &Sample| (1.0..=1e20).contains(&point.size) && (0.0..=1e9).contains(&point.seconds);
        self.points.iter().all(is_possible)
            && self.points.is_sorted_by(|a, b| bucket(a.size) < bucket(b.size))
            && self.points.is_empty() == (self.samples == 0)
    }

    pub(super) fn record(&mut self, size: f64, seconds: f64) {
        let size = size.max(1.0);
        // The first call may have built a program or warmed a cache. If the second shows that, the first is forgotten.
        if self.samples == 1 {
            self.points.retain(|first| first.seconds <= seconds * (first.size / size).max(1.0));
        }
        self.samples = self.samples.saturating_add(1);
        match self.points.binary_search_by_key(&bucket(size), |point| bucket(point.size)) {
            Err(index) => self.points.insert(index, Sample { size, seconds }),
            Ok(index) => {
                // Noise only ever adds time. So a much quicker run is believed at once, and a slower one by degrees.
                let point = &mut self.points[index];
                let weight = if seconds < point.seconds / 4.0 { 1.0 } else { AGILITY };
                point.seconds += weight * (seconds.min(2.0 * point.seconds + 1e-7) - point.seconds);
                point.size += weight * (size - point.size);
            }
        }
    }

    /// Whether the size is far beyond any that has been seen.
    pub(super) fn is_far_from(&self, size: f64) -> bool {
        self.points.last().is_some_and(|last| size > BASELINE * BASELINE * last.size)
    }

    /// The seconds for each unit of size at the large end. Until the sizes are far enough apart to tell, time is taken
    /// to be in proportion to size, with no more than `usual` for each unit.
    fn slope(&self, usual: f64) -> Option<f64> {
        let last = self.points.last()?;
        let base = self.points.iter().rfind(|point| BASELINE * point.size <= last.size);
        let slope = base.map_or(usual, |base| (last.seconds - base.seconds) / (last.size - base.size));
        Some(slope.clamp(0.0, last.seconds / last.size))
    }

    /// The seconds at no size, and the slope.
    pub(super) fn line(&self, usual: f64) -> Option<(f64, f64)> {
        Some((self.predict(0.0, usual)?, self.slope(usual)?))
    }

    pub(super) fn predict(&self, size: f64, usual: f64) -> Option<f64> {
        let (size, slope) = (size.max(1.0), self.slope(usual)?);
        let (below, above) = self.points.split_at(self.points.partition_point(|point| point.size <= size));
        Some(match (below.last(), above.first()) {
            (Some(a), Some(b)) => a.seconds + (b.seconds - a.seconds) * (size - a.size) / (b.size - a.size),
            (Some(last), None) => last.seconds + slope * (size - last.size),
            (None, first) => {
                let first = first?;
                first.seconds - slope.min(first.seconds / first.size) * (first.size - size)
            }
        })
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn curve(samples: &[(f64, f64)]) -> Curve {
        let mut curve = Curve::default();
        samples.iter().for_each(|&(size, seconds)| curve.record(size, seconds));
        assert!(curve.is_sound());
        curve
    }

    #[track_caller]
    fn assert_near(found: Option<f64>, expected: f64) {
        assert!((found.unwrap() / expected - 1.0).abs() < 0.01, "{found:?} is not {expected}");
    }

    #[test]
    fn unseen_sizes_follow_the_latency_and_the_rate() {
        let time = |size: f64| 20e-6 + size / 5e9;
        let curve = curve(&[1e3, 1e5, 1e6].map(|size| (size, time(size))));
        [0.0, 3e4, 5e5, 1e9].into_iter().for_each(|size| assert_near(curve.predict(size, f64::INFINITY), time(size)));
        assert_near(curve.line(1.0).map(|(_, slope)| 1.0 / slope), 5e9);
    }

    #[test]
    fn one_size_is_scaled_in_proportion_or_at_the_usual_rate() {
        let curve = curve(&[(100.0, 1e-3); 3]);
        assert_near(curve.predict(400.0, f64::INFINITY), 4e-3);
        assert_near(curve.predict(1e6, 1e-9), 2e-3);
        assert_eq!(Curve::default().predict(1.0, 1.0), None);
    }

    #[test]
    fn a_slow_first_call_is_forgotten_and_a_later_hiccup_counts_little() {
        assert_near(curve(&[(100.0, 1.0), (100.0, 1e-3)]).predict(100.0, f64::INFINITY), 1e-3);
        assert_near(curve(&[(100.0, 1.0), (200.0, 2e-3)]).predict(100.0, f64::INFINITY), 1e-3);
        assert_near(curve(&[(9.0, 1e-3), (9.0, 1e-3), (9.0, 5.0)]).predict(9.0, f64::INFINITY), 1.25e-3);
    }

    #[test]
    fn a_lasting_change_is_followed() {
        let samples: Vec<_> = [(9.0, 1e-3); 50].into_iter().chain([(9.0, 1e-2); 40]).collect();
        assert_near(curve(&samples).predict(9.0, f64::INFINITY), 1e-2);
    }
}
