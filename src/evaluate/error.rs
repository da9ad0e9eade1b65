//! The distance between two models' outputs, and what it means.

use serde::Serialize;

/// What an output was taken to be, which decides what its error is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OutputKind {
    /// The error is the KL divergence.
    Logits,
    /// The KL divergence and, for a sequence, the relative error if that is larger.
    Probabilities,
    /// The share that changed.
    Labels,
    /// The relative error. The cosine says more of how a search will rank.
    Embedding,
    /// The relative error.
    Values,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OutputError {
    pub name: String,
    pub kind: OutputKind,
    /// The L2 norm of the difference over that of the reference.
    pub relative_error: f64,
    pub cosine: f64,
    pub max_abs_error: f64,
    /// For logits and probabilities, the share of rows whose largest value is in the same place. For labels, the share
    /// that are equal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top1: Option<f64>,
    /// For logits and probabilities, the mean KL divergence of a row, in nats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kl: Option<f64>,
    /// Whether it counts towards the model's error.
    pub judged: bool,
    #[serde(flatten)]
    pub measures: Measures,
    /// A measure that adds up over sites, and varies little from sample to sample. Zero if the output does not rank.
    #[serde(skip)]
    pub(super) damage: f64,
}

/// The ways in which an output can be off. Those that do not apply to it are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Measures {
    /// The KL divergence of the softmax or, if larger and the logits may be read so, of the sigmoids.
    pub divergence: f64,
    /// The relative error: of the small channels alone if that is larger, and for a head, about each row's mean.
    pub distance: f64,
    /// The share of labels that changed, or of rows that only one of the outputs has.
    pub changed: f64,
}

impl Measures {
    /// The most that is taken for close on real inputs.
    pub(crate) const CEILING: Measures = Measures { divergence: 0.15, distance: 0.25, changed: 0.1 };
    /// A model is unsure of made-up images, sounds and encoder states, and diverges about twice as far on them as on real ones.
    pub(crate) const SYNTHETIC_CEILING: Measures = Measures { divergence: 0.3, distance: 0.25, changed: 0.3 };

    pub(crate) fn with_damage_times(&self, factor: f64) -> Measures {
        Measures {
            divergence: self.divergence * factor,
            distance: self.distance * factor.sqrt(),
            changed: self.changed * factor.sqrt(),
        }
    }

    /// How many times the damage that `ceiling` allows this is. Damage goes as a divergence does, and as the square of
    /// the other two.
    pub(crate) fn excess(&self, ceiling: &Measures) -> f64 {
        let ratios = [self.distance / ceiling.distance, self.changed / ceiling.changed];
        ratios.map(|ratio| ratio * ratio).into_iter().fold(self.divergence / ceiling.divergence, f64::max)
    }
}

impl OutputError {
    /// The largest of its [`Measures`]: KL divergence for logits, the share that changed for labels, and relative error
    /// for any other output.
    pub fn error(&self) -> f64 {
        self.measures.divergence.max(self.measures.distance).max(self.measures.changed)
    }

    /// The figures that suit the output, in words.
    pub fn summary(&self) -> String {
        let Measures { divergence, distance, changed } = self.measures;
        let percent = |share: f64| format!("{:.1}%", 100.0 * share);
        let mut parts = vec![];
        match (self.kind, self.top1) {
            (OutputKind::Labels, Some(top1)) => parts.push(format!("{} of labels the same", percent(top1))),
            (_, Some(top1)) => parts.extend([
                format!("KL {}", figure(divergence)),
                format!("the same top choice {} of the time", percent(top1)),
            ]),
            (OutputKind::Embedding, _) => parts.push(format!("cosine {:.4}", self.cosine)),
            _ if divergence > distance => parts.push(format!("KL {}", figure(divergence))),
            _ => {}
        }
        if distance > 0.0 || parts.is_empty() {
            parts.push(format!("relative error {}", figure(distance)));
        }
        if changed > 0.0 && self.kind != OutputKind::Labels {
            parts.push(format!("length off by {}", percent(changed)));
        }
        parts.join(", ")
    }
}

/// An error to four places, or with an exponent if it is smaller.
pub fn figure(value: f64) -> String {
    if value != 0.0 && value.abs() < 1e-3 { format!("{value:.2e}") } else { format!("{value:.4}") }
}

/// The judged output with the largest error.
pub fn worst_output(outputs: &[OutputError]) -> Option<&OutputError> {
    outputs.iter().filter(|output| output.judged).max_by(|a, b| a.error().total_cmp(&b.error()))
}

/// A model's error: that of its worst output, KV caches aside.
pub fn worst_error(outputs: &[OutputError]) -> f64 {
    worst_output(outputs).map_or(0.0, OutputError::error)
}

/// The damage of the worst output: a KL divergence, or a squared relative error.
pub(crate) fn worst_damage(outputs: &[OutputError]) -> f64 {
    outputs.iter().map(|output| output.damage).fold(0.0, f64::max)
}

/// How many times the damage that `ceiling` allows the worst output has.
pub(crate) fn worst_excess(outputs: &[OutputError], ceiling: &Measures) -> f64 {
    outputs.iter().filter(|output| output.judged).map(|output| output.measures.excess(ceiling)).fold(0.0, f64::max)
}

/// What an [excess](worst_excess) over the usual ceiling means, in plain words.
pub(crate) fn verdict(excess: f64) -> &'static str {
    match excess {
        ..=0.1 => "Very close to the original",
        ..=1.0 => "Close to the original",
        ..=4.0 => "Noticeably different from the original",
        _ => "Far from the original",
    }
}
