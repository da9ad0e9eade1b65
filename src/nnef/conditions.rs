//! A graph's conditions on the sizes of its inputs, as the manifest holds them.
//!
//! They are written as trees. tract's parser would simplify their text, and some are there to check that very step.

use crate::ops::conditions::{Condition, Conditions};
use serde::{Deserialize, Serialize};
use tract_core::internal::*;

#[derive(Serialize, Deserialize)]
pub struct Stored {
    node: String,
    test: Term,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Term {
    Number(i64),
    Symbol(String),
    Sum(Vec<Term>),
    Product(Vec<Term>),
    Quotient(Box<Term>, std::num::NonZeroU32),
    Min(Vec<Term>),
    Max(Vec<Term>),
    AtLeast(Box<[Term; 2]>),
    Equal(Box<[Term; 2]>),
}

fn term(dim: &TDim) -> TractResult<Term> {
    let all = |dims: &[TDim]| dims.iter().map(term).collect::<TractResult<_>>();
    Ok(match dim {
        TDim::Val(value) => Term::Number(*value),
        TDim::Sym(symbol) => Term::Symbol(symbol.to_string()),
        TDim::Add(terms) => Term::Sum(all(terms)?),
        TDim::Mul(terms) => Term::Product(all(terms)?),
        TDim::MulInt(factor, dim) => Term::Product(vec![Term::Number(*factor), term(dim)?]),
        TDim::Div(dim, by) => Term::Quotient(term(dim)?.into(), u32::try_from(*by)?.try_into()?),
        TDim::Min(terms) => Term::Min(all(terms)?),
        TDim::Max(terms) | TDim::Broadcast(terms) => Term::Max(all(terms)?),
        TDim::Ge(a, b) => Term::AtLeast([term(a)?, term(b)?].into()),
        TDim::Eq(a, b) => Term::Equal([term(a)?, term(b)?].into()),
    })
}

fn dim(term: &Term, symbols: &SymbolScope) -> TDim {
    let (one, all) =
        (|term| Box::new(dim(term, symbols)), |terms: &[Term]| terms.iter().map(|term| dim(term, symbols)).collect());
    match term {
        Term::Number(value) => TDim::Val(*value),
        Term::Symbol(name) => symbols.sym(name).into(),
        Term::Sum(terms) => TDim::Add(all(terms)),
        Term::Product(terms) => TDim::Mul(all(terms)),
        Term::Quotient(term, by) => TDim::Div(one(term), by.get().into()),
        Term::Min(terms) => TDim::Min(all(terms)),
        Term::Max(terms) => TDim::Max(all(terms)),
        Term::AtLeast(pair) => TDim::Ge(one(&pair[0]), one(&pair[1])),
        Term::Equal(pair) => TDim::Eq(one(&pair[0]), one(&pair[1])),
    }
}

pub fn store(model: &TypedModel) -> TractResult<Vec<Stored>> {
    Conditions::of(model)
        .0
        .into_iter()
        .map(|Condition { test, node }| Ok(Stored { node, test: term(&test)? }))
        .collect()
}

pub fn restore(stored: &[Stored], model: &mut TypedModel) {
    let condition = |stored: &Stored| Condition { test: dim(&stored.test, &model.symbols), node: stored.node.clone() };
    Conditions(stored.iter().map(condition).collect()).add_to(model);
}
