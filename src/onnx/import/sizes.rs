//! What is known of symbolic lengths while a graph is typed, and what is assumed of them.
//!
//! Where an op's simple form is right only for some sizes, such as a slice that must not pass the end, the importer
//! assumes such sizes. That becomes a condition of the graph, and inputs that break it get a graph of their own.
//! Only the inputs' sizes are known before a run, so nothing is assumed of a length that a run finds.

#![allow(clippy::mutable_key_type, reason = "a symbol hashes by its id")]

use crate::ops::conditions::{Condition, Conditions};
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use tract_core::internal::*;

/// The most terms in a length. tract's algebra takes exponential time, so anything larger is left to the run.
const MOST_TERMS: usize = 32;

/// The size that stands for any other when a sign must be guessed.
const TYPICAL: i64 = 32;

#[derive(Default)]
pub struct Sizes {
    /// The symbols of the model's inputs.
    given: Vec<Symbol>,
    /// Their values in the run that the graph is typed for. Every assumption is true of these.
    hints: Option<SymbolValues>,
    /// Whether to take two lengths for different, rather than compare them in the run.
    pub guesses: bool,
    /// Whether a comparison was left to the run for want of that.
    pub could_guess: Cell<bool>,
    /// Lengths of tensors, which cannot be negative.
    lengths: RefCell<HashSet<TDim>>,
    assumed: RefCell<Assumed>,
    /// How many symbols have been made for lengths that a run finds.
    made: Cell<usize>,
    /// Symbols that an op was told of through the values of other nodes, and so does not find itself.
    pub told: RefCell<HashSet<Symbol>>,
    /// The node that is being imported.
    node: RefCell<String>,
}

/// The conditions of one graph.
#[derive(Default)]
pub struct Assumed {
    pub conditions: Conditions,
    /// The symbols that the graph cannot run without having these values.
    pub required: HashMap<Symbol, TDim>,
    answers: HashMap<TDim, bool>,
}

fn parts(dim: &TDim) -> TVec<&TDim> {
    match dim {
        TDim::Val(_) | TDim::Sym(_) => tvec!(),
        TDim::Add(terms) | TDim::Mul(terms) | TDim::Min(terms) | TDim::Max(terms) | TDim::Broadcast(terms) => {
            terms.iter().collect()
        }
        TDim::MulInt(_, term) | TDim::Div(term, _) => tvec!(&**term),
        TDim::Ge(a, b) | TDim::Eq(a, b) => tvec!(&**a, &**b),
    }
}

fn terms(dim: &TDim) -> usize {
    1 + parts(dim).into_iter().map(terms).sum::<usize>()
}

/// tract's algebra rounds a quotient down where its arithmetic rounds toward zero, so it is exact only without one.
pub fn has_quotient(dim: &TDim) -> bool {
    matches!(dim, TDim::Div(..)) || parts(dim).into_iter().any(has_quotient)
}

fn equal(a: &TDim, b: &TDim) -> TDim {
    TDim::Eq(a.clone().into(), b.clone().into())
}

impl Sizes {
    pub fn new(given: Vec<Symbol>, hints: Option<SymbolValues>, guesses: bool) -> Sizes {
        Sizes { given, hints, guesses, ..Sizes::default() }
    }

    pub fn is_given(&self, dim: &TDim) -> bool {
        match dim {
            TDim::Sym(symbol) => self.given.contains(symbol),
            _ => parts(dim).into_iter().all(|part| self.is_given(part)),
        }
    }

    /// A length that only the run knows.
    pub fn fresh(&self, symbols: &SymbolScope) -> TDim {
        symbols.new_with_prefix(&format!("varying{}", self.made.replace(self.made.get() + 1))).into()
    }

    pub fn enter_node(&self, label: &str) {
        label.clone_into(&mut self.node.borrow_mut());
    }

    /// Makes `assumed` the conditions that are added to, and returns those that were.
    pub fn swap(&self, assumed: Assumed) -> Assumed {
        self.assumed.replace(assumed)
    }

    pub fn note_lengths(&self, shape: &[TDim]) {
        self.lengths.borrow_mut().extend(shape.iter().filter(|dim| !parts(dim).is_empty()).cloned());
    }

    /// The least and the most that it can be.
    fn bounds(&self, dim: &TDim) -> [f64; 2] {
        let all = || parts(dim).into_iter().map(|part| self.bounds(part));
        let each = |join: fn(f64, f64) -> f64| all().reduce(|a, b| [join(a[0], b[0]), join(a[1], b[1])]);
        let times = |a: [f64; 2], b: [f64; 2]| {
            let corners = a.map(|a| b.map(|b| if a == 0.0 || b == 0.0 { 0.0 } else { a * b }));
            [f64::min, f64::max]
                .map(|pick| pick(pick(corners[0][0], corners[0][1]), pick(corners[1][0], corners[1][1])))
        };
        let bounds = match dim {
            &TDim::Val(value) => return [value as f64; 2],
            TDim::Sym(_) | TDim::Broadcast(_) => return [0.0, f64::INFINITY],
            TDim::Ge(..) | TDim::Eq(..) => return [0.0, 1.0],
            TDim::Add(_) => each(|a, b| a + b),
            TDim::Min(_) => each(f64::min),
            TDim::Max(_) => each(f64::max),
            TDim::Mul(_) => all().reduce(times),
            TDim::MulInt(factor, term) => Some(times([*factor as f64; 2], self.bounds(term))),
            TDim::Div(term, by) => Some(self.bounds(term).map(|bound| (bound / *by as f64).trunc())),
        };
        let [low, high] = bounds.unwrap_or([f64::NEG_INFINITY, f64::INFINITY]);
        [if low < 0.0 && self.lengths.borrow().contains(dim) { 0.0 } else { low }, high]
    }

    /// The least and the most that `a - b` can be.
    fn gap(&self, a: &TDim, b: &TDim) -> [f64; 2] {
        if let Some((a, b)) = a.as_i64().zip(b.as_i64()) {
            return [(i128::from(a) - i128::from(b)) as f64; 2];
        }
        let (of_a, of_b) = (self.bounds(a), self.bounds(b));
        let apart = [of_a[0] - of_b[1], of_a[1] - of_b[0]];
        if a.as_i64().is_some() || b.as_i64().is_some() {
            apart
        } else if a == b {
            [0.0; 2]
        } else if has_quotient(a) || has_quotient(b) {
            apart
        } else {
            let joint = self.bounds(&(a.clone() - b));
            [apart[0].max(joint[0]), apart[1].min(joint[1])]
        }
    }

    /// Whether `a >= b`, if that is the same for all sizes.
    pub fn proves_at_least(&self, a: &TDim, b: &TDim) -> Option<bool> {
        let [low, high] = self.gap(a, b);
        (low >= 0.0 || high < 0.0).then_some(low >= 0.0)
    }

    pub fn proves_equal(&self, a: &TDim, b: &TDim) -> Option<bool> {
        let [low, high] = self.gap(a, b);
        if low == 0.0 && high == 0.0 { Some(true) } else { (low > 0.0 || high < 0.0).then_some(false) }
    }

    fn assume(&self, test: TDim, proof: impl FnOnce() -> Option<bool>) -> bool {
        if let Some(&answer) = self.assumed.borrow().answers.get(&test) {
            return answer;
        }
        let answer = proof().unwrap_or_else(|| {
            let possible = self.hints.as_ref().is_none_or(|hints| test.maybe_eval_to_i64(hints) == Some(1));
            let condition = Condition { test: test.clone(), node: self.node.borrow().clone() };
            let taken = possible && self.is_given(&test);
            self.assumed.borrow_mut().conditions.0.extend(taken.then_some(condition));
            taken
        });
        self.assumed.borrow_mut().answers.insert(test, answer);
        answer
    }

    /// Whether the graph may rely on `a >= b`, because it is proved or has now become a condition.
    pub fn assume_at_least(&self, a: &TDim, b: &TDim) -> bool {
        self.assume(TDim::Ge(a.clone().into(), b.clone().into()), || self.proves_at_least(a, b))
    }

    pub fn assume_equal(&self, a: &TDim, b: &TDim) -> bool {
        a == b || self.assume(equal(a, b), || self.proves_equal(a, b))
    }

    /// Notes that no other size than `b` could ever be right for `a`.
    pub fn require(&self, a: &TDim, b: &TDim) {
        if let (TDim::Sym(symbol), TDim::Val(_), true) = (a, b, self.is_given(a)) {
            self.assumed.borrow_mut().required.insert(symbol.clone(), b.clone());
        }
    }

    pub fn assume_different(&self, a: &TDim, b: &TDim) -> bool {
        self.assume(equal(&equal(a, b), &TDim::Val(0)), || self.proves_equal(a, b).map(|same| !same))
    }

    /// Whether `a >= b`, assuming whichever answer a typical size gives.
    pub fn decide_at_least(&self, a: &TDim, b: &TDim) -> Option<bool> {
        self.proves_at_least(a, b).or_else(|| {
            let typical = self.given.iter().fold(SymbolValues::default(), |all, symbol| all.with(symbol, TYPICAL));
            let likely = a.maybe_eval_to_i64(&typical)? >= b.maybe_eval_to_i64(&typical)?;
            let assume = |&at_least: &bool| match at_least {
                true => self.assume_at_least(a, b),
                false => self.assume_at_least(b, &TDim::Add(vec![a.clone(), TDim::Val(1)])),
            };
            [likely, !likely].into_iter().find(assume)
        })
    }

    /// Whether `a == b`, assuming that it is not if that may be.
    pub fn decide_equal(&self, a: &TDim, b: &TDim) -> Option<bool> {
        if self.assume_different(a, b) { Some(false) } else { self.assume_equal(a, b).then_some(true) }
    }

    /// Whether a comparison that cannot be proved should be decided now. If not, the run makes it.
    pub fn settles_comparisons(&self) -> bool {
        self.could_guess.set(true);
        self.guesses || self.hints.is_some()
    }

    /// The simplest form of an expression, if the graph may rely on its having the same value.
    pub fn simplified(&self, raw: TDim) -> Option<TDim> {
        if terms(&raw) > 2 * MOST_TERMS || (has_quotient(&raw) && !self.is_given(&raw)) {
            return None;
        }
        let simple = raw.clone().reduce();
        let exact = || !has_quotient(&raw) || self.assume(equal(&raw, &simple), || None);
        (terms(&simple) <= MOST_TERMS && exact()).then_some(simple)
    }

    pub fn sum(&self, a: &TDim, b: &TDim) -> Option<TDim> {
        self.simplified(TDim::Add(vec![a.clone(), b.clone()]))
    }

    pub fn difference(&self, a: &TDim, b: &TDim) -> Option<TDim> {
        self.sum(a, &TDim::MulInt(-1, b.clone().into()))
    }

    /// `a / b`, rounded toward zero.
    pub fn quotient(&self, a: &TDim, b: &TDim) -> Option<TDim> {
        let divides = !has_quotient(a) && !has_quotient(b) && !matches!(b, TDim::Val(..=0));
        match (a.maybe_div(b).ok().filter(|_| divides), b) {
            (Some((whole, 1)), _) if (whole.clone() * b).expand_polynomial() == a.clone().expand_polynomial() => {
                self.assume_at_least(b, &TDim::Val(1)).then_some(whole)
            }
            (_, &TDim::Val(by @ 1..)) if self.assume_at_least(a, &TDim::Val(0)) => {
                self.simplified(TDim::Div(a.clone().into(), by as u64))
            }
            _ => None,
        }
    }
}
