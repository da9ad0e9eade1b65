//! Deciding each site's format and blocks. It is written once, over sites, for files and graphs alike.
//!
//! `screen` settles what the options and the weights alone decide. `allocate` orders the rest by the
//! error that a byte would save, and `refine` calibrates, checks and raises until the error will do.

mod allocate;
mod options;
mod refine;
mod screen;

pub use options::{Calibration, Options};
pub use refine::Checked;

use crate::encode::Encoded;
use crate::evaluate::worst_error;
use crate::format::Format;
use crate::graph::guard;
use crate::progress::Progress;
use crate::site::{Reason, Site};
use refine::{Refiner, Setback};
use tract_core::internal::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    pub format: Format,
    pub reason: Option<Reason>,
    /// Whether mixed precision may change it.
    free: bool,
}

/// What to plan for.
pub struct Subject<'a> {
    pub sites: &'a [Site],
    /// Makes the portable float graph.
    pub graph: &'a (dyn Fn() -> TractResult<TypedModel> + Sync),
    /// The bytes that the model would take in these formats, at most.
    pub size: &'a (dyn Fn(&[Choice]) -> TractResult<usize> + Sync),
    /// Called when a pass over the weights is done with those it has read.
    pub release: &'a (dyn Fn() + Sync),
}

pub struct Plan {
    /// By site.
    pub choices: Vec<Choice>,
    /// By site. A quantized site without an entry is for scale search to encode.
    pub encoded: Vec<Option<Encoded>>,
    pub checked: Option<Checked>,
    /// What the user should know.
    pub notes: Vec<String>,
}

impl Plan {
    fn unchecked(subject: &Subject, options: &Options, choices: Vec<Choice>, note: String) -> TractResult<Plan> {
        ensure!(options.max_error.is_none(), "the error budget cannot be held: {note}");
        check_size(subject, options, &choices)?;
        Ok(Plan { encoded: vec![None; choices.len()], choices, checked: None, notes: vec![note] })
    }
}

/// Call it inside the thread pool.
pub fn plan(subject: &Subject, options: &Options, progress: &dyn Progress) -> TractResult<Plan> {
    let mut choices = screen::screen(subject, options, progress)?;
    check_size(subject, options, &choices)?;
    if options.calibration == Calibration::None {
        return Plan::unchecked(subject, options, choices, "Nothing was checked, as no model was run.".into());
    }
    let refined = Refiner::new(subject, options, &choices, progress)
        .and_then(|refiner| Ok(guard(|| refiner.refine(choices.clone()))?));
    let problem = match refined {
        Ok(plan) => return check_error(options, plan),
        Err(Setback::Options(fault)) => return Err(fault),
        Err(Setback::Run(fault)) if options.calibration != Calibration::Generated => {
            return Err(fault.context("cannot calibrate the model on these samples"));
        }
        Err(Setback::Run(problem) | Setback::Unmeasurable(problem)) => problem,
    };
    let mut note = format!("Nothing was checked, as the model cannot be measured: {problem:#}.");
    if choices.iter().any(|choice| choice.free) {
        note += " Weights are Q8_0, which is safe without a check; ask for the type q4_0 to have that anyway.";
    }
    for choice in choices.iter_mut().filter(|choice| choice.free) {
        (choice.format, choice.reason) = (Format::Q8_0, Some(Reason::Unchecked));
    }
    check_size(subject, options, &choices).with_context(|| note.clone())?;
    Plan::unchecked(subject, options, choices, note)
}

fn check_error(options: &Options, plan: Plan) -> TractResult<Plan> {
    if let Some((budget, checked)) = options.max_error.zip(plan.checked.as_ref()) {
        let error = worst_error(&checked.outputs);
        ensure!(
            error <= budget,
            "an error of {budget} cannot be met with these options; the least that can is {error:.3e}"
        );
    }
    Ok(plan)
}

fn check_size(subject: &Subject, options: &Options, choices: &[Choice]) -> TractResult<()> {
    let Some(budget) = options.max_size else { return Ok(()) };
    let size = (subject.size)(choices)?;
    ensure!(size <= budget, "a size of {budget} bytes cannot be met; the smallest that can is {size} bytes");
    Ok(())
}
