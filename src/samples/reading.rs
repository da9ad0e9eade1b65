//! Readings of a model's inputs: what they may hold, and on which scale. A graph seldom settles either.

use crate::interface::{Input, Role};
use std::fmt;

/// What generated inputs show or say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Scenes,
    Print,
    Textures,
    Speech,
    Music,
    Noise,
    /// From a normal distribution.
    Numbers,
    /// Mostly small, with a few large ones.
    SparseNumbers,
    /// The written passages.
    Prose,
    /// What a language model writes itself.
    OwnText,
    /// In no order, and as frequent as a language's.
    Tokens,
    RareTokens,
}

/// The share of a kind of content that is checked on, and is fitted on only if the model responds to no other.
pub const UNFITTED: f64 = 0.01;

impl Content {
    /// What an input with this role may hold, each with its share of the samples if the model responds to them all alike.
    pub fn of(role: Role) -> &'static [(Content, f64)] {
        match role {
            Role::Image(_) => &[(Content::Scenes, 1.0), (Content::Print, 0.1), (Content::Textures, UNFITTED)],
            Role::Waveform | Role::Spectrogram(_) => {
                &[(Content::Speech, 1.0), (Content::Music, 0.15), (Content::Noise, UNFITTED)]
            }
            Role::Tokens(_) => &[(Content::Tokens, 1.0), (Content::RareTokens, UNFITTED)],
            _ => &[(Content::Numbers, 1.0), (Content::SparseNumbers, UNFITTED)],
        }
    }

    pub fn is_text(self) -> bool {
        matches!(self, Content::Prose | Content::OwnText | Content::Tokens | Content::RareTokens)
    }

    pub fn is_image_or_sound(self) -> bool {
        !self.is_text() && !matches!(self, Content::Numbers | Content::SparseNumbers)
    }
}

impl fmt::Display for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Content::Scenes => "scenes",
            Content::Print => "printed text",
            Content::Textures => "textures",
            Content::Speech => "speech",
            Content::Music => "music",
            Content::Noise => "noise",
            Content::Numbers => "normal numbers",
            Content::SparseNumbers => "sparse numbers",
            Content::Prose => "written text",
            Content::OwnText => "the model's own text",
            Content::Tokens => "common tokens",
            Content::RareTokens => "rare tokens",
        })
    }
}

/// How content becomes an input's values: `content * scale + offset`, by an image's channel. Pixels start in [0, 1], a
/// waveform and numbers with a deviation of 1, and a spectrogram as base-10 logarithms of power.
#[derive(Clone, Debug, PartialEq)]
pub struct Scaling {
    pub name: String,
    pub scale: [f32; 3],
    pub offset: [f32; 3],
}

/// The loudness of speech in a file whose samples run from -1 to 1.
const SPEECH_LEVEL: f32 = 0.08;

impl Scaling {
    pub fn new(name: impl Into<String>, scale: f32, offset: f32) -> Scaling {
        Scaling { name: name.into(), scale: [scale; 3], offset: [offset; 3] }
    }

    pub fn standard_waveform() -> Scaling {
        Scaling::new("at unit variance", 1.0, 0.0)
    }

    pub fn whisper_spectrogram() -> Scaling {
        Scaling::new("as log-mel bands from about -1 to 1", 0.25, 1.0)
    }

    /// The scalings that an input may have, the commonest first.
    pub fn of(input: &Input) -> Vec<Scaling> {
        let bytes = Scaling::new("with pixels from 0 to 255", 255.0, 0.0);
        match (input.role, input.range) {
            (role, Some([low, high])) => {
                // What the content's own values run from and to.
                let [from, to] = match role {
                    Role::Waveform => [-1.0 / SPEECH_LEVEL, 1.0 / SPEECH_LEVEL],
                    Role::Spectrogram(_) => [-7.0, 1.5],
                    Role::Image(_) => [0.0, 1.0],
                    _ => [-3.0, 3.0],
                };
                let scale = (high - low) / (to - from);
                vec![Scaling::new(format!("from {low} to {high}"), scale, low - scale * from)]
            }
            (Role::Image(_), _) if !input.fact.datum_type.is_float() => vec![bytes],
            (Role::Image(_), _) => vec![
                Scaling {
                    name: "with standardized pixels".into(),
                    scale: [4.37, 4.46, 4.44],
                    offset: [-2.12, -2.04, -1.8],
                },
                Scaling::new("with pixels from -1 to 1", 2.0, -1.0),
                Scaling::new("with pixels from 0 to 1", 1.0, 0.0),
                bytes,
                Scaling::new("with pixels from -128 to 127", 255.0, -128.0),
            ],
            (Role::Waveform, _) => vec![
                Scaling::new("from -1 to 1", SPEECH_LEVEL, 0.0),
                Scaling::standard_waveform(),
                Scaling::new("as 16-bit samples", 32_768.0 * SPEECH_LEVEL, 0.0),
            ],
            (Role::Spectrogram(_), _) => vec![
                Scaling::new("as standardized log-mel bands", 0.55, 2.0),
                Scaling::whisper_spectrogram(),
                Scaling::new("as natural-log mel bands", std::f32::consts::LN_10, 3.0),
                Scaling::new("as mel bands in decibels", 10.0, 10.0),
            ],
            _ => [1.0, 0.125, 8.0, 64.0].map(|size| Scaling::new(format!("of size {size}"), size, 0.0)).into(),
        }
    }
}

/// One way to fill a model's inputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    pub content: Content,
    /// That of the model's first input of floats or pixels, if it has any.
    pub scaling: Option<Scaling>,
}

impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.scaling {
            Some(scaling) if self.content.is_text() => write!(f, "{}, beside numbers {}", self.content, scaling.name),
            Some(scaling) => write!(f, "{} {}", self.content, scaling.name),
            None => self.content.fmt(f),
        }
    }
}
