//! The choices that need no model to be run: from the options, and from the weights themselves.

use super::{Choice, Options, Subject};
use crate::format::{Format, block_bytes};
use crate::progress::Progress;
use crate::site::{Reason, Site};
use rayon::prelude::*;
use tract_core::internal::*;
use tract_quant_kernels::{Bits, FloatMatrix};
use wildmatch::WildMatch;

/// The range of largest weights that f16 scales serve. Past it, a scale of an eighth overflows.
/// Under it, scales are a few steps of the smallest f16, and blocks lose most of their levels.
const LARGEST: f32 = 500_000.0;
const SMALLEST: f32 = 1e-5;

pub fn screen(subject: &Subject, options: &Options, progress: &dyn Progress) -> TractResult<Vec<Choice>> {
    let mut requests = vec![None; subject.sites.len()];
    for (pattern, format) in &options.set {
        let (wild, mut matched) = (WildMatch::new(pattern), false);
        for (site, request) in subject.sites.iter().zip(&mut requests) {
            if site.users.iter().chain([&site.name]).any(|name| wild.matches(name)) {
                (*request, matched) = (Some(*format), true);
            }
        }
        ensure!(
            matched,
            "the pattern {pattern:?} matches no weight and no node that uses one; `inspect` lists their names"
        );
    }
    progress.stage("reading weights", subject.sites.iter().map(|site| site.bytes as u64).sum());
    let choose = |(site, request): (&Site, Option<Format>)| {
        let choice = choose(site, request, options.format);
        (subject.release)();
        progress.advance(site.bytes as u64);
        choice
    };
    Ok(subject.sites.iter().zip(requests).map(choose).collect())
}

fn choose(site: &Site, request: Option<Format>, format: Option<Format>) -> Choice {
    let float = |reason| Choice { format: Format::Float, reason, free: false };
    let Some(matrix) = site.as_float().filter(|_| site.reason != Some(Reason::Overridable)) else {
        return float(site.reason);
    };
    let Survey { largest, signed, zeros } = Survey::of(matrix);
    let (rows, cols) = (matrix.rows(), matrix.cols());
    let impossible = match largest {
        _ if !largest.is_finite() => Some(Reason::NotFinite),
        _ if largest > LARGEST => Some(Reason::TooLarge),
        _ if largest < SMALLEST && largest > 0.0 => Some(Reason::TooSmall),
        _ => None,
    };
    // Sines, DFT bases and masks peak at exactly 1. Filter banks are sparse and never negative. A
    // single column is a list of frequencies or gains, with nothing summed to average errors out.
    let computed = largest == 1.0 || (!signed && largest > 0.0 && 2 * zeros > rows * cols) || cols == 1;
    let narrow = block_bytes(Bits::Four, rows, cols) >= site.bytes;
    match (impossible, request, format) {
        (Some(reason), ..) => float(Some(reason)),
        (_, Some(format), _) => Choice { format, reason: Some(Reason::Requested), free: false },
        _ if computed => float(Some(if cols == 1 { Reason::TooNarrow } else { Reason::NotLearned })),
        (_, _, Some(format)) => Choice { format, reason: None, free: false },
        _ if narrow => float(Some(Reason::TooNarrow)),
        _ if site.reason.is_some() => float(site.reason),
        _ => Choice { format: Format::Q4_0, reason: None, free: true },
    }
}

#[derive(Default)]
struct Survey {
    /// The largest magnitude, or NaN.
    largest: f32,
    signed: bool,
    zeros: usize,
}

impl Survey {
    fn of(matrix: &FloatMatrix) -> Survey {
        const RUN: usize = 64;
        let part = |values: &mut Vec<f32>, first: usize| {
            let rows = first..matrix.rows().min(first + RUN);
            values.resize(rows.len() * matrix.cols(), 0.0);
            matrix.read_rows(rows, values);
            // Magnitudes order as their bits do, with NaN on top.
            let largest = f32::from_bits(
                values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits() as i32)) as u32,
            );
            let signed = values.iter().any(|&value| value < 0.0);
            Survey {
                largest,
                signed,
                zeros: if signed { 0 } else { values.iter().filter(|&&value| value == 0.0).count() },
            }
        };
        (0..matrix.rows()).into_par_iter().step_by(RUN).map_init(Vec::new, part).reduce(Survey::default, |a, b| {
            Survey {
                largest: f32::from_bits(a.largest.to_bits().max(b.largest.to_bits())),
                signed: a.signed || b.signed,
                zeros: a.zeros + b.zeros,
            }
        })
    }
}
