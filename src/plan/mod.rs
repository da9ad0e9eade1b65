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

use crate::calibrate::Import;
use crate::encode::Encoded;
use crate::evaluate::worst_error;
use crate::format::Format;
use crate::graph::guard;
use crate::panic::Panic;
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
    pub graph: Import<'a>,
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
    pub outcome: Outcome,
    /// What the user should know.
    pub notes: Vec<String>,
}

/// What is known of a plan's error.
pub enum Outcome {
    Checked(Box<Checked>),
    /// Nothing, for this reason.
    Unchecked(String),
    /// Nothing, as this runtime cannot run the model, for this reason.
    CannotRun(String),
}

impl Plan {
    pub fn checked(&self) -> Option<&Checked> {
        if let Outcome::Checked(checked) = &self.outcome { Some(checked) } else { None }
    }

    /// How close the result is, in plain words.
    pub fn verdict(&self) -> String {
        match &self.outcome {
            Outcome::Checked(checked) => checked.findings.verdict(),
            Outcome::Unchecked(reason) => format!("Not checked: {reason}."),
            Outcome::CannotRun(reason) => {
                format!("This runtime cannot run the model, so nothing was checked: {reason}.")
            }
        }
    }

    fn unchecked(subject: &Subject, options: &Options, choices: Vec<Choice>, outcome: Outcome) -> TractResult<Plan> {
        let mut plan = Plan { encoded: vec![None; choices.len()], choices, outcome, notes: vec![] };
        ensure!(options.max_error.is_none(), "the error budget cannot be held. {}", plan.verdict());
        if plan.choices.iter().any(|choice| choice.reason == Some(Reason::Unchecked)) {
            check_size(subject, options, &plan.choices).with_context(|| plan.verdict())?;
            plan.notes.push(
                "With no check, weights are Q8_0, which loses least; ask for the type q4_0 to have that anyway.".into(),
            );
        }
        Ok(plan)
    }
}

/// Call it inside the thread pool.
pub fn plan(subject: &Subject, options: &Options, progress: &dyn Progress) -> TractResult<Plan> {
    let mut choices = screen::screen(subject, options, progress)?;
    check_size(subject, options, &choices)?;
    if options.calibration == Calibration::None {
        return Plan::unchecked(subject, options, choices, Outcome::Unchecked("no model was run".into()));
    }
    let refined = Refiner::new(subject, options, &choices, progress)
        .and_then(|refiner| Ok(guard(|| refiner.refine(choices.clone()))?));
    let is_bug = |error: &TractError| error.downcast_ref::<Panic>().is_some_and(|panic| !panic.in_tract);
    let outcome = match refined {
        Ok(plan) => return check_error(options, plan),
        Err(Setback::Options(fault)) => return Err(fault),
        Err(Setback::Load(fault) | Setback::Run(fault)) if is_bug(&fault) => return Err(fault),
        Err(Setback::Load(fault)) if options.calibration != Calibration::Generated => {
            return Err(fault.context("this runtime cannot run the model, so it cannot be calibrated"));
        }
        Err(Setback::Run(fault)) if options.calibration != Calibration::Generated => {
            return Err(fault.context("cannot calibrate the model on these samples"));
        }
        Err(Setback::Load(problem)) => Outcome::CannotRun(format!("{problem:#}")),
        Err(Setback::Run(problem) | Setback::Unmeasurable(problem)) => Outcome::Unchecked(format!("{problem:#}")),
    };
    for choice in choices.iter_mut().filter(|choice| choice.free) {
        (choice.format, choice.reason) = (Format::Q8_0, Some(Reason::Unchecked));
    }
    Plan::unchecked(subject, options, choices, outcome)
}

fn check_error(options: &Options, plan: Plan) -> TractResult<Plan> {
    if let Some((budget, checked)) = options.max_error.zip(plan.checked()) {
        let error = worst_error(&checked.findings.outputs);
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
