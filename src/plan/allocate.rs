//! Mixed precision: spending bytes where they save the most error.

use super::Choice;
use crate::calibrate::Likeness;
use crate::format::{Format, block_bytes};
use crate::site::{Reason, Site};
use tract_quant_kernels::Bits;

/// The part of a product's damage under scale search that calibration leaves. A table keeps it all.
const AFTER_CALIBRATION: f64 = 0.35;
/// The part of a site's damage at Q4_0 that it has at Q8_0: 1/256, and its activations' rounding.
const AT_EIGHT_BITS: f64 = 0.01;

/// By default a site is raised if its share of the damage is this many times its share of the cost,
/// and the file has grown by less than `GROWTH`.
const OUTSIZED: f64 = 2.0;
/// On made-up text and numbers it takes this many times. At 2, MiniLM grows by 3% for a twelfth less error.
const OUTSIZED_ON_TEXT: f64 = 2.7;
const GROWTH: f64 = 0.06;
/// A site with this share of the damage, such as a tied table, may take the file this far.
const DOMINANT: f64 = 0.25;
const DOMINANT_GROWTH: f64 = 0.195;
/// Shares are of the damage that is left, but of no less than this part of what there was. Otherwise
/// each raise would make the next look outsized.
const SETTLED: f64 = 0.3;
/// Time counts as cost too: 8-bit products take up to 1.75 times as long, and float ones 2.5 times.
const TIME_WEIGHT: f64 = 0.5;

#[derive(Clone, Copy, Debug)]
struct Raise {
    site: usize,
    to: Format,
    saving: f64,
    /// As shares of the model's.
    bytes: f64,
    cost: f64,
}

/// Every way to raise a site, the best buy first.
pub struct Ladder {
    /// By site, its expected damage at Q4_0.
    damages: Vec<f64>,
    raises: Vec<Raise>,
}

impl Ladder {
    /// `damages` and `work` are by site. `size` is that of the model with the `choices` as they are.
    pub fn new(sites: &[Site], choices: &[Choice], damages: &[f64], work: &[f64], size: usize) -> Ladder {
        let expected =
            |(site, damage): (&Site, &f64)| damage * if site.ops.contains(&"Gather") { 1.0 } else { AFTER_CALIBRATION };
        let damages: Vec<f64> = sites.iter().zip(damages).map(expected).collect();
        let mut raises = Vec::new();
        for (site, matrix) in sites
            .iter()
            .enumerate()
            .filter(|(site, _)| choices[*site].free)
            .filter_map(|(at, site)| Some((at, site.as_float()?)))
        {
            let [four, eight] = [Bits::Four, Bits::Eight].map(|bits| block_bytes(bits, matrix.rows(), matrix.cols()));
            let steps = [
                (Format::Q8_0, 1.0 - AT_EIGHT_BITS, eight - four),
                (Format::Float, AT_EIGHT_BITS, sites[site].bytes.saturating_sub(eight)),
            ];
            for (to, part, bytes) in steps {
                let bytes = bytes as f64 / size as f64;
                raises.push(Raise {
                    site,
                    to,
                    saving: damages[site] * part,
                    bytes,
                    cost: bytes + TIME_WEIGHT * work[site] + 1e-9,
                });
            }
        }
        // Sites whose damage could not be measured still go to Q8_0 before any of them goes to float.
        raises.sort_by(|a, b| (b.saving / b.cost).total_cmp(&(a.saving / a.cost)).then(a.to.rung().cmp(&b.to.rung())));
        Ladder { damages, raises }
    }

    pub fn damage(&self, site: usize, format: Format) -> f64 {
        self.damages[site] * [1.0, AT_EIGHT_BITS, 0.0][format.rung()]
    }

    pub fn total(&self, choices: &[Choice]) -> f64 {
        choices.iter().enumerate().map(|(site, choice)| self.damage(site, choice.format)).sum()
    }

    /// Takes, in order, the raises that `wanted` accepts given the damage left and the growth so far.
    /// Returns the growth, if it took any.
    fn climb(&self, choices: &mut [Choice], wanted: impl Fn(&Raise, f64, f64) -> bool) -> Option<f64> {
        let (mut left, mut growth, mut raised) = (self.total(choices), 0.0, false);
        for raise in &self.raises {
            let choice = &mut choices[raise.site];
            if choice.format.rung() + 1 == raise.to.rung() && wanted(raise, left, growth) {
                (choice.format, choice.reason) = (raise.to, Some(Reason::Sensitive));
                (left, growth, raised) = (left - raise.saving, growth + raise.bytes, true);
            }
        }
        raised.then_some(growth)
    }

    /// Raises the few sites that do outsized damage.
    pub fn raise_outsized(&self, choices: &mut [Choice], likeness: Likeness) {
        let (total, times) =
            (self.total(choices), if likeness == Likeness::Partial { OUTSIZED_ON_TEXT } else { OUTSIZED });
        let outsized =
            |raise: &Raise, left: f64| raise.saving >= (times * raise.cost).max(0.002) * left.max(SETTLED * total);
        // A dominant site goes first, so that small ones do not use up its room.
        let dominant = self.climb(choices, |raise, _, growth| {
            raise.saving >= DOMINANT * total
                && raise.saving >= raise.cost * total
                && growth + raise.bytes <= DOMINANT_GROWTH
        });
        let room = GROWTH.min(DOMINANT_GROWTH - dominant.unwrap_or(0.0))
            - dominant.filter(|&growth| growth <= GROWTH).unwrap_or(0.0);
        self.climb(choices, |raise, left, growth| outsized(raise, left) && growth + raise.bytes <= room);
    }

    /// Raises sites until the file has grown by `room`, as a share of its size at the start.
    pub fn fill(&self, choices: &mut [Choice], room: f64) {
        self.climb(choices, |raise, _, growth| raise.saving > 0.0 && growth + raise.bytes <= room);
    }

    /// Raises sites, no higher than `highest`, until the expected damage is `part` of what it is now.
    /// Says whether there was any to raise.
    pub fn reduce(&self, choices: &mut [Choice], part: f64, highest: Format) -> bool {
        let goal = part * self.total(choices);
        self.climb(choices, |raise, left, _| raise.to.rung() <= highest.rung() && (left > goal || goal == 0.0))
            .is_some()
    }
}
